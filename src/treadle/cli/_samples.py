"""What `treadle train` records about its validation examples when it ends."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from treadle import data, report, run
from treadle.cli._dataset import spread
from treadle.cli._task import Task
from treadle.loop import Trainer
from treadle.parallel import on_leader

_RECONSTRUCTIONS = 15
_PREDICTIONS = 40
_MISTAKES = 10
_MAX_SEARCHED = 1000


def write_report(
    run_dir: Path, trainer: Trainer, task: Task, valid: data.Loader, results: Mapping[str, Any]
) -> None:
    """The report, with the sections that need the model and the data."""

    def show(model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        images, outputs = batch["image"], task.apply(model, batch["image"])
        if task.classes is None:
            return {"images": images, "reconstructions": outputs}
        return {"images": images, "labels": batch["label"], "predictions": outputs.argmax(-1)}

    count = _RECONSTRUCTIONS
    if task.classes:
        # The better the model, the more examples it takes to find mistakes to show.
        error_rate = max(1 - results["accuracy"], _MISTAKES / _MAX_SEARCHED)
        count = max(_PREDICTIONS, math.ceil(_MISTAKES / error_rate))
    some = data.subset(valid.source, spread(len(valid.source), count))
    samples = trainer.predict(task.loader(some, valid.batch_size), show)
    if task.classes:
        is_right = samples["labels"] == samples["predictions"]
        wrong, right = np.flatnonzero(~is_right), np.flatnonzero(is_right)
        wrong = wrong[spread(len(wrong), max(_MISTAKES, _PREDICTIONS - len(right)))]
        shown = np.concatenate([wrong, right[spread(len(right), _PREDICTIONS - len(wrong))]])
        samples = {name: rows[shown] for name, rows in samples.items()}
    samples["confusion"] = getattr(results.get("confusion"), "matrix", None)
    on_leader(lambda: str(report.write_report(run_dir, classes=task.classes, **samples)))


def list_files(path: Path, source: data.Source) -> None:
    """Records which image files were held out, in the form that 'predict --list' reads."""
    if os.path.isfile(source.name(0)):
        names = "".join(f"{os.path.abspath(source.name(i))}\n" for i in range(len(source)))
        on_leader(lambda: run.write_atomically(path, os.fsencode(names)))
