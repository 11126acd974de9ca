import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from treadle import trackers


def read_json_lines(path):
    return [(row["step"], row["loss"]) for row in map(json.loads, path.read_text().splitlines())]


def read_tensorboard(path):
    events = EventAccumulator(str(path)).Reload().Scalars("train/loss")
    return [(event.step, event.value) for event in events]


@pytest.mark.parametrize(
    ("kind", "read"),
    [(trackers.JsonLines, read_json_lines), (trackers.TensorBoard, read_tensorboard)],
)
def test_a_resumed_run_reads_back_with_each_step_once(tmp_path, kind, read):
    for start, losses in ((0, [1.0, 0.5, 9.0, 9.0]), (2, [0.25])):
        tracker = kind(tmp_path / "log")
        tracker.rewind(start)
        for step, loss in enumerate(losses, start + 1):
            tracker.write(step, "train", {"loss": loss, "per_class": [1, 2]})
    assert read(tmp_path / "log") == [(1, 1.0), (2, 0.5), (3, 0.25)]


def test_json_lines_are_strict_json_and_a_cut_line_is_moved_aside(tmp_path):
    tracker = trackers.JsonLines(tmp_path / "log")
    tracker.write(1, "valid", {"loss": float("nan")})
    with tracker.path.open("a") as file:
        file.write('{"step": 2, "lo')
    tracker.rewind(5)
    assert tracker.path.read_text() == '{"step": 1, "split": "valid", "loss": null}\n'
    assert (tmp_path / "log.rewound").read_text() == '{"step": 2, "lo\n'
