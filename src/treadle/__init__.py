"""Treadle: the training loop for JAX."""

from treadle._errors import TreadleError
from treadle._version import __version__

__all__ = ["TreadleError", "__version__"]
