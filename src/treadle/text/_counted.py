"""Working only on the tokens that count, such as a chat's answers, with shapes that stay fixed."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from treadle.rewrites import on_one_cpu

# The shares of a batch's tokens, in eighths, that each get a branch of the program.
_EIGHTHS = (2, 4, 5, 6, 8)
_MIN_TOKENS = 128


def on_counted(fn: Callable[..., Any], counted: jax.Array | None, *by_token: jax.Array) -> Any:
    """`fn(*by_token)`, where its results for tokens that are not `counted` do not matter.

    `fn` returns results with a row for each token, and then sums over the tokens, to which those
    tokens must add nothing. A GPU would wait for the host to choose a branch, and several devices
    would exchange their tokens, so there `fn` gets all of them.
    """
    if counted is None or counted.size < _MIN_TOKENS or not on_one_cpu():
        return fn(*by_token)
    sizes = [-(-counted.size * eighths // 8) for eighths in _EIGHTHS]
    order = jnp.argsort(~counted.ravel(), stable=True)

    def on_first(size: int) -> Any:
        places = jnp.unravel_index(order[:size], counted.shape)

        def spread(rows: jax.Array) -> jax.Array:
            zeros = jnp.zeros((*counted.shape, *rows.shape[1:]), rows.dtype)
            return zeros.at[places].set(rows, unique_indices=True)

        results, sums = fn(*(x[places] for x in by_token))
        return jax.tree.map(spread, results), sums

    too_small = (jnp.array(sizes) < counted.sum()).sum()
    return lax.switch(too_small, [functools.partial(on_first, size) for size in sizes])
