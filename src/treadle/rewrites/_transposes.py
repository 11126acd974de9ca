"""Transposing in two passes that stay in the cache.

XLA writes a transpose in order, and so reads its source across rows. Where the rows are a power of
two long, each of those reads evicts the others, and two passes take a quarter of the time of one.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from treadle.rewrites._fusion import MIN_SIZE, laid_out, on_one_device

_BLOCK = 8


def transposed(x: jax.Array, order: Sequence[int]) -> jax.Array:
    """`lax.transpose`, of an array that lies in row-major order and for a reader that wants it."""
    # The axes from `first` to `last` stay together, and end up innermost.
    first = last = order[-1]
    while first - 1 in order[: order.index(first)][-1:]:
        first -= 1
    rows = math.prod(x.shape[first : last + 1])
    if last == x.ndim - 1 or x.size < MIN_SIZE or rows % _BLOCK or not on_one_device():
        return lax.transpose(x, order)
    blocks = x.reshape(*x.shape[:first], rows // _BLOCK, _BLOCK, *x.shape[last + 1 :])
    blocks = laid_out(jnp.moveaxis(blocks, first + 1, -1))
    merged = [a - (last - first) * (a > last) for a in order if not first < a <= last]
    return laid_out(blocks.transpose(*merged, blocks.ndim - 1)).reshape([x.shape[a] for a in order])
