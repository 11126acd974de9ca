"""Opens a run of `treadle train` from its directory alone."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any, Self

import optax

from treadle import run
from treadle.cli._task import Task, read_description
from treadle.parallel import Layout
from treadle.step import State, Step


@dataclasses.dataclass(frozen=True)
class Trained:
    task: Task
    model: Any
    weights: run.Weights
    flags: dict[str, Any]
    notes: dict[str, Any]

    @classmethod
    def open(cls, run_dir: Path, *, best: bool) -> Self:
        description = read_description(run_dir)
        settings = description["settings"]["user"]
        task = Task.from_json(settings["task"])
        weights = run.load(run_dir, best=best)
        model = weights.into(task.factory())
        return cls(task, model, weights, settings["flags"], description["notes"])

    def on_devices(self, layout: Layout | None = None) -> tuple[Step, State]:
        """A step that evaluates and predicts in the precision that the run validated in."""
        task = self.task
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Every BatchNorm")  # This step will never train.
            step = Step(
                self.model, optax.identity(), task.loss, plugins=task.plugins(), layout=layout
            )
        return step, step.init()
