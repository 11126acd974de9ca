"""PyTorch's operations as JAX functions, a file per family. Importing a file registers it."""

from treadle.pytorch._operations import (  # noqa: F401
    attention,
    convolution,
    creation,
    elementwise,
    indexing,
    normalization,
    products,
    recurrent,
    reductions,
    resampling,
    shapes,
)
from treadle.pytorch._operations.table import TABLE, Operation, TensorType, find, register

__all__ = ["TABLE", "Operation", "TensorType", "find", "register"]
