"""A loss plot that redraws itself in a notebook."""

import sys
from collections.abc import Sequence
from typing import Any

from treadle.report._charts import Row, history_charts
from treadle.report._svg import draw


def in_notebook() -> bool:
    """Whether this process is a kernel of Jupyter, Colab or the like."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class LivePlot:
    """Charts of the loss and each metric, which stay in one output of the notebook."""

    def __init__(self) -> None:
        self._handle: Any = None

    def update(self, history: Sequence[Row]) -> None:
        """Redraws from all the rows so far."""
        from IPython.display import display

        charts = history_charts(history)
        if not charts:
            return
        bundle = {
            "text/html": f"<div>{''.join(map(draw, charts))}</div>",
            "text/plain": f"Training curves at step {history[-1]['step']}",
        }
        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)
