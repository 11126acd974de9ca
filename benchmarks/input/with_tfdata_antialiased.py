"""tf.data resizing as Treadle, DALI and PyTorch do."""

import tensorflow as tf

from benchmarks.input.with_tfdata import VERSION, jpeg

__all__ = ["SETTINGS", "VERSION", "jpeg"]

SETTINGS = {"jpeg": [{"calls": tf.data.AUTOTUNE, "antialias": True}]}
