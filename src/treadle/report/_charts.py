"""Turns a run's rows into line charts, which the SVG and the Matplotlib code both draw."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Row = Mapping[str, Any]

# Okabe and Ito's colours, which stay distinct for colour-blind readers.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
_BOOKKEEPING = {"step", "split", "epoch", "count"}
_MAX_POINTS = 400


@dataclass(frozen=True)
class Line:
    name: str
    colour: str
    steps: Sequence[float]
    values: Sequence[float]


@dataclass(frozen=True)
class Chart:
    title: str
    lines: Sequence[Line]
    from_zero: bool = False

    @property
    def is_logarithmic(self) -> bool:
        """A loss that falls tenfold would otherwise hide most of the run in a flat tail."""
        values = [value for line in self.lines for value in line.values]
        return self.title == "loss" and 0 < 10 * min(values) < max(values)


def metric_names(rows: Iterable[Row]) -> list[str]:
    """The names that have a number in some row: the loss first, the learning rate last."""
    names = {key: None for row in rows for key, value in row.items() if is_number(value)}
    found = [name for name in names if name not in _BOOKKEEPING]
    return sorted(found, key=lambda name: (name != "loss", name == "learning_rate"))


def history_charts(rows: Sequence[Row]) -> list[Chart]:
    """A chart per metric, with a line per split."""
    splits: dict[str, list[Row]] = {"train": []}
    for row in rows:
        splits.setdefault(row.get("split", "train"), []).append(row)
    charts = []
    for name in metric_names(rows):
        lines = [
            _line(split, COLOURS[index % len(COLOURS)], own, name)
            for index, (split, own) in enumerate(splits.items())
        ]
        drawn = [line for line in lines if line.steps]
        charts.append(Chart(name.replace("_", " "), drawn, from_zero=name == "learning_rate"))
    return charts


def timing_charts(rows: Sequence[Row]) -> list[Chart]:
    titles = {"examples_per_second": "examples per second", "data_wait": "share waiting on data"}
    lines = {title: _line("train", COLOURS[0], rows, key) for key, title in titles.items()}
    return [Chart(title, [line], from_zero=True) for title, line in lines.items() if line.steps]


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _line(name: str, colour: str, rows: Sequence[Row], key: str) -> Line:
    points = np.array([(row["step"], row[key]) for row in rows if is_number(row.get(key))], float)
    if len(points) > _MAX_POINTS:
        points = np.array([part.mean(axis=0) for part in np.array_split(points, _MAX_POINTS)])
    steps, values = points.reshape(-1, 2).T.tolist()
    return Line(name, colour, steps, values)
