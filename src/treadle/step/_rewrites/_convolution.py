"""Convolutions in the one layout that XLA's CPU back end runs quickly."""

from typing import Any

import jax
import numpy as np
from jax import lax

from treadle.step._rewrites._interpreter import bind


def channels_last(eqn: Any, x: jax.Array, kernel: jax.Array) -> jax.Array | None:
    """Any convolution as one from NHWC and HWIO to NHWC."""
    lhs, rhs, out = eqn.params["dimension_numbers"]
    rank = len(lhs)
    image = (0, rank - 1, *range(1, rank - 1))
    numbers = lax.ConvDimensionNumbers(image, (rank - 1, rank - 2, *range(rank - 2)), image)
    if numbers == (lhs, rhs, out) or eqn.params["out_sharding"] is not None:
        return None
    x = lax.transpose(x, (lhs[0], *lhs[2:], lhs[1]))
    kernel = lax.transpose(kernel, (*rhs[2:], rhs[1], rhs[0]))
    y = bind(eqn, x, kernel, dimension_numbers=numbers)
    return lax.transpose(y, np.argsort((out[0], *out[2:], out[1])).tolist())
