"""Large matrix products on operands that are computed whole beforehand.

XLA would transpose an operand, as for a weight's gradient, inside the loop that computes it, which
then reads across rows and runs several times slower than the two would apart.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from treadle.rewrites._fusion import MIN_SIZE, laid_out, on_one_device
from treadle.rewrites._interpreter import bind


def product(eqn: Any, x: jax.Array, y: jax.Array) -> jax.Array | None:
    """A product of whole matrices, each in the order in which it lies, if it can be."""
    is_large = max(x.size, y.size) >= MIN_SIZE and min(x.size, y.size) > 0
    if not (is_large and jnp.issubdtype(x.dtype, jnp.floating) and on_one_device()):
        return None
    summed, batch = eqn.params["dimension_numbers"]
    if not summed[0]:
        return None
    (a, a_axis), (b, b_axis) = map(_matrices, (x, y), batch, summed)
    stacked = tuple(range(a.ndim - 2))
    # Only a single matrix can be multiplied by its columns as it lies, and best the narrower one.
    swaps = not stacked and a_axis == b_axis == 0 and 2 * b.shape[1] <= min(a.shape)
    if swaps:
        a, b = b, a
    if stacked and a_axis == a.ndim - 2:
        swaps = b_axis != a_axis or b.size < a.size
        if swaps:
            (a, a_axis), (b, b_axis) = (b, b_axis), (a, a_axis)
        if a_axis == a.ndim - 2:
            a, a_axis = laid_out(a.swapaxes(-1, -2)), a.ndim - 1
    z: jax.Array = bind(eqn, a, b, dimension_numbers=(((a_axis,), (b_axis,)), (stacked, stacked)))
    return (laid_out(z).swapaxes(-1, -2) if swaps else z).reshape(eqn.outvars[0].aval.shape)


def _matrices(x: jax.Array, batch: Sequence[int], summed: Sequence[int]) -> tuple[jax.Array, int]:
    """`x` as a matrix or a stack of them, and its axis that is summed over."""
    free = [axis for axis in range(x.ndim) if axis not in (*batch, *summed)]
    by_rows = max(summed) > max(free, default=-1)
    first, second = (free, summed) if by_rows else (summed, free)
    order = (*batch, *first, *second)
    x = laid_out(x)
    if order != tuple(range(x.ndim)):
        x = laid_out(lax.transpose(x, order))
    stack = x.shape[: len(batch)]
    rows = math.prod(x.shape[len(batch) : len(batch) + len(first)])
    return x.reshape(*stack, rows, -1), len(batch) + by_rows
