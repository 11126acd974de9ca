"""Showing and recording how training is going."""

import datetime
import sys
import time
from collections.abc import Callable
from typing import Any, Self

from rich import progress as rich_progress
from rich.console import Console
from rich.table import Column

from treadle import report
from treadle.loop._actions import as_text, to_stderr
from treadle.loop._cron import Event
from treadle.loop._feeder import Feeder
from treadle.parallel import is_leader
from treadle.run import Tracker
from treadle.step import batch_size_so_far, steps_done

REFRESH_SECONDS = 0.5
_LINE_SECONDS = 10.0
_PLOT_SECONDS = 2.0


class Progress:
    """A bar on a terminal, a live plot in a notebook, and otherwise a plain line now and then."""

    name = "treadle.progress"

    def __init__(self, feeder: Feeder, history: Callable[[], list[Any]], *, shown: bool) -> None:
        self._feeder, self._history = feeder, history
        self._shown = shown and is_leader()
        self._bar: rich_progress.Progress | None = None
        self._plot: report.LivePlot | None = None
        self._origin: tuple[float, int] | None = None
        self._examples = 0
        self._last_line = self._last_plot = time.monotonic()

    def __enter__(self) -> Self:
        if self._shown and report.in_notebook():
            self._plot = report.LivePlot()
        elif self._shown and sys.stderr.isatty() and not Console(stderr=True).is_dumb_terminal:
            self._bar = _make_bar()
            start = steps_done(self._feeder.state)
            self._task = self._bar.add_task(
                "compiling", total=self._feeder.last_step, completed=start
            )
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()
        if self._plot:
            self._plot.update(self._history())

    def say(self, line: str) -> None:
        """Writes a line that stays. While there is a bar, standard error goes above it."""
        if self._shown:
            to_stderr(line)

    def __call__(self, event: Event) -> None:
        if not self._shown:
            return
        now, status = time.monotonic(), self._status(event)
        if self._bar:
            self._bar.update(self._task, completed=event.step, description=status, refresh=True)
        elif now - self._last_line >= _LINE_SECONDS or self._feeder.done:
            goal = f"/{self._feeder.last_step}" if self._feeder.last_step else ""
            self.say(f"step {event.step}{goal}  {status}")
            self._last_line = now
        if self._plot and now - self._last_plot >= _PLOT_SECONDS:
            self._plot.update(self._history())
            self._last_plot = now

    def _status(self, event: Event) -> str:
        shown = {"loss": event.metrics.get("loss"), "lr": event.metrics.get("learning_rate")}
        parts = [as_text({name: value for name, value in shown.items() if value is not None})]
        # Rates start from the first event, which leaves compilation out of them.
        if self._origin is None:
            self._origin = time.monotonic(), event.step
            return parts[0]
        self._examples += event.metrics.get("count", 0)
        seconds, steps = time.monotonic() - self._origin[0], event.step - self._origin[1]
        parts.append(f"{self._examples / seconds:,.0f} examples/s")
        if self._feeder.last_step and not self._feeder.done:
            left = round((self._feeder.last_step - event.step) * seconds / steps)
            parts.append(f"{datetime.timedelta(seconds=left)} left")
        return "  ".join(parts)


class Timings:
    """Logs throughput and the share of time spent waiting for data, apart from the metrics.

    That way the metric log of a resumed run is the very same as an unbroken one's.
    """

    name = "treadle.timings"

    def __init__(self, feeder: Feeder, tracker: Tracker) -> None:
        self._feeder, self._tracker = feeder, tracker
        self._last = (0, 0.0, 0.0)

    def rewind(self, step: int) -> None:
        self._last = (step, 0.0, 0.0)
        if is_leader():
            self._tracker.rewind(step)

    def __call__(self, event: Event) -> None:
        now = (event.step, self._feeder.train_seconds, self._feeder.wait_seconds)
        steps, seconds, waited = (a - b for a, b in zip(now, self._last, strict=True))
        self._last = now
        if is_leader() and seconds:
            # Just after a resume, `count` also covers steps that an earlier process timed.
            examples = min(event.metrics.get("count", 0), steps * batch_size_so_far(event.state))
            rates = {"examples_per_second": examples / seconds, "data_wait": waited / seconds}
            self._tracker.write(event.step, "train", {"seconds": seconds, **rates})


def _make_bar() -> rich_progress.Progress:
    return rich_progress.Progress(
        rich_progress.BarColumn(bar_width=None),
        rich_progress.MofNCompleteColumn(table_column=Column(no_wrap=True)),
        rich_progress.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        auto_refresh=False,
        expand=True,
        # Output that is piped somewhere must stay there, rather than join the bar's stream.
        redirect_stdout=sys.stdout.isatty(),
    )
