"""Attention, in parts that skip what a causal mask hides and that bound the memory of scores."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from treadle.pytorch._operations.creation import dropout
from treadle.pytorch._operations.table import at_least_float32, register
from treadle.rewrites import on_one_cpu

# From this length, attention holds the scores of only one block of queries at a time.
_LONG = 2048
_QUERIES_PER_BLOCK = range(512, 127, -1)
# On a CPU, causal attention takes its queries in tiles, each with only the keys up to its end.
# More and smaller tiles would skip a little more, and take much longer to compile.
_TILE, _MAX_TILES = 256, 4

# What has a row for each query: itself, its position if attention is causal, and two masks.
_ByQuery: TypeAlias = tuple[Array, Array | None, Array | None, Array | None]


@register("aten.scaled_dot_product_attention.default")
def attention(
    query: Array,
    keys: Array,
    values: Array,
    mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    key: Array,
    same_document: Array | None = None,
) -> Array:
    arrays = query, keys, values, mask, same_document, key
    attended: Array = _attention(*arrays, dropout_p, is_causal, scale, enable_gqa)
    return attended


# The layers of a model then share one trace of it, and of its gradient.
@functools.partial(jax.jit, static_argnums=range(6, 10))
def _attention(
    query: Array,
    keys: Array,
    values: Array,
    mask: Array | None,
    same_document: Array | None,
    key: Array,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    shares_keys: bool,
) -> Array:
    length = query.shape[-2]
    positions = jnp.arange(length)[:, None] if is_causal else None
    by_query = (query, positions, mask, same_document)
    attend = functools.partial(_attend, dropout_p, scale, shares_keys)
    if export.is_symbolic_dim(length):
        return attend(keys, values, key, *by_query)
    attend = functools.partial(_in_blocks, attend) if length >= _LONG else attend
    # Tiles would draw other dropout masks than the same step does on other devices.
    if length < _TILE or not is_causal or dropout_p or keys.shape[-2] != length or not on_one_cpu():
        return attend(keys, values, key, *by_query)
    count = min(max(length // _TILE, 2), _MAX_TILES)
    edges = itertools.pairwise(length * number // count for number in range(count + 1))
    tiles = [
        attend(keys[..., :stop, :], values[..., :stop, :], key, *_tile(by_query, start, stop))
        for start, stop in edges
    ]
    return jnp.concatenate(tiles, -2)


def _tile(by_query: _ByQuery, start: int, stop: int) -> _ByQuery:
    """The queries from `start` to `stop`, and their masks of the keys before `stop`."""

    def rows(x: Array) -> Array:
        return x if x.ndim < 2 or x.shape[-2] == 1 else x[..., start:stop, :]

    query, positions, *masks = jax.tree.map(rows, by_query)
    mask, same_document = jax.tree.map(lambda x: x[..., :stop] if x.ndim else x, masks)
    return query, positions, mask, same_document


def _in_blocks(
    whole: Callable[..., Array], keys: Array, values: Array, key: Array, *by_query: Any
) -> Array:
    attend, length = functools.partial(whole, keys, values), by_query[0].shape[-2]
    size = next((n for n in _QUERIES_PER_BLOCK if length % n == 0), None)
    if size is None:
        return attend(key, *by_query)

    def rows(index: Array, x: Array) -> Array:
        # A block is every n-th query, so that a sequence split over devices stays evenly split.
        if x.ndim < 2 or x.shape[-2] == 1:
            return x
        strided = x.reshape(*x.shape[:-2], size, length // size, x.shape[-1])
        result: jax.Array = lax.dynamic_index_in_dim(strided, index, x.ndim - 1, keepdims=False)
        return result

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def block(index: Array) -> Array:
        parts = jax.tree.map(functools.partial(rows, index), by_query)
        return attend(jax.random.fold_in(key, index), *parts)

    blocks: Array = jnp.moveaxis(lax.map(block, jnp.arange(length // size)), 0, -2)
    return blocks.reshape(*blocks.shape[:-3], length, blocks.shape[-1])


def _attend(
    dropout_p: float,
    scale: float | None,
    shares_keys: bool,
    keys: Array,
    values: Array,
    key: Array,
    query: Array,
    positions: Array | None,
    mask: Array | None,
    same_document: Array | None,
) -> Array:
    """`positions` are those of the queries, if each may attend only to earlier keys."""

    def product(axes: str, x: Array, shared: Array) -> Array:
        if not shares_keys:
            return jnp.einsum(f"...qa,...{axes}->...qb", x, shared)
        groups = x.reshape(*x.shape[:-3], shared.shape[-3], -1, *x.shape[-2:])
        y = jnp.einsum(f"...gqa,...{axes}->...gqb", groups, shared)
        return y.reshape(*y.shape[:-4], -1, *y.shape[-2:])

    scores = at_least_float32(product("ba", query, keys))
    scores *= query.shape[-1] ** -0.5 if scale is None else scale
    if mask is not None and mask.dtype != bool:
        scores, mask = scores + mask, mask != -jnp.inf
    allowed = None if positions is None else positions >= jnp.arange(scores.shape[-1])
    for rule in (mask, same_document):
        if rule is not None:
            allowed = rule if allowed is None else allowed & rule
    if allowed is not None:
        scores = jnp.where(allowed, scores, np.finfo(scores.dtype).min)
    weights = jax.nn.softmax(scores)
    if dropout_p:
        weights = dropout(weights, dropout_p, key)[0]
    attended = product("ab", weights.astype(values.dtype), values)
    if mask is None or allowed is None:
        return attended
    # A query that may attend to nothing gets zeros.
    return jnp.where(allowed.any(-1, keepdims=True), attended, 0)
