"""Places to send metrics. Subclass `Tracker` for another."""

from treadle.run import JsonLines, TensorBoard, Tracker

__all__ = ["JsonLines", "TensorBoard", "Tracker"]
