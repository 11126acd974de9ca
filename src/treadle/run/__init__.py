"""The run directory: its record, checkpoints and metric log."""

from treadle.run._checkpoints import Checkpoints, annotate, reserve
from treadle.run._files import strict_json, write_atomically
from treadle.run._record import HISTORY, TIMINGS, read_history, read_run, read_timings
from treadle.run._shelf import has_progress
from treadle.run._tensorboard import TensorBoard
from treadle.run._trackers import JsonLines, Tracker
from treadle.run._weights import Weights, load

__all__ = [
    "HISTORY",
    "TIMINGS",
    "Checkpoints",
    "JsonLines",
    "TensorBoard",
    "Tracker",
    "Weights",
    "annotate",
    "has_progress",
    "load",
    "read_history",
    "read_run",
    "read_timings",
    "reserve",
    "strict_json",
    "write_atomically",
]
