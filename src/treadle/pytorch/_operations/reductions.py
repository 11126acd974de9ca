"""Sums, extremes, running totals and sorting."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array, export, lax

from treadle.pytorch._operations.table import Ints, Scalar, TensorType, at_least_float32, register

Dims: TypeAlias = int | Ints | None


def _axes(x: Array, dims: Dims) -> tuple[int, ...] | None:
    """PyTorch reads an empty list as every axis, and lets a scalar have an axis 0."""
    if dims is None or x.ndim == 0:
        return None
    return (dims,) if isinstance(dims, int) else tuple(dims) or None


def _register_reduction(name: str, reduce: Callable[..., Array]) -> None:
    @register(name)
    def reduction(
        x: Array, dims: Dims = None, keepdim: bool = False, dtype: Any = None, *, like: TensorType
    ) -> Array:
        return reduce(x.astype(like.dtype), _axes(x, dims), keepdims=keepdim)


for _name in ("amax", "amin", "any", "mean", "prod", "sum"):
    _register_reduction(f"aten.{_name}", getattr(jnp, _name))
_register_reduction("aten.max.default", jnp.max)
_register_reduction("aten.min.default", jnp.min)


@register("aten.var.correction")
def var(
    x: Array, dims: Dims = None, correction: float | None = None, keepdim: bool = False
) -> Array:
    correction = 1 if correction is None else correction
    return jnp.var(x, _axes(x, dims), keepdims=keepdim, correction=correction)


@register("aten.linalg_vector_norm.default")
def vector_norm(
    x: Array, ord: float = 2, dims: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Array:
    x, axes = at_least_float32(x), _axes(x, dims)
    sizes = jnp.where(x == 0, 0, jnp.abs(x))
    if ord == 0:
        return (x != 0).sum(axes, keepdims=keepdim)
    if abs(ord) == jnp.inf:
        return (jnp.max if ord > 0 else jnp.min)(sizes, axes, keepdims=keepdim)
    total = (sizes**ord).sum(axes, keepdims=keepdim)
    # The gradient of the norm of zeros is zero in PyTorch, where the root's would be NaN.
    return jnp.where(total == 0, 0, jnp.where(total == 0, 1, total) ** (1 / ord))


@register("aten.argmax")
def argmax(x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    # Outside its 64-bit mode, JAX cannot compile an argmax that takes or gives int64.
    if x.dtype == jnp.int64:
        x = x == x.max(dim, keepdims=True)
    if dim is None:
        return lax.argmax(x.ravel(), 0, jnp.int32).reshape((1,) * (x.ndim * keepdim))
    position = lax.argmax(x, dim % x.ndim, jnp.int32)
    return jnp.expand_dims(position, dim) if keepdim else position


@register("aten.argmin")
def argmin(x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    return argmax(-x if jnp.issubdtype(x.dtype, jnp.floating) else ~x, dim, keepdim)


def _with_position(x: Array, position: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    """The gradient goes to the one element that was picked, even among equals."""
    value = jnp.take_along_axis(x, position.astype(jnp.int32), dim, mode="clip")
    return (value, position) if keepdim else (value.squeeze(dim), position.squeeze(dim))


@register("aten.max.dim")
def max_(x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    return _with_position(x, argmax(x, dim, True), dim, keepdim)


@register("aten.min.dim")
def min_(x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    return _with_position(x, argmin(x, dim, True), dim, keepdim)


@register("aten.cumsum")
def cumsum(x: Array, dim: int, dtype: Any = None, *, like: TensorType) -> Array:
    if export.is_symbolic_dim(x.shape[dim]):  # An associative scan needs the length.
        return lax.cumsum(x.astype(like.dtype), dim % x.ndim)
    total: Array = lax.associative_scan(jnp.add, x.astype(like.dtype), axis=dim % x.ndim)
    return total


@register("aten.diff.default")
def diff(
    x: Array, n: int = 1, dim: int = -1, prepend: Array | None = None, append: Array | None = None
) -> Array:
    return jnp.diff(x, n, dim, prepend, append)


@register("aten.cumprod")
def cumprod(x: Array, dim: int, dtype: Any = None, *, like: TensorType) -> Array:
    if export.is_symbolic_dim(x.shape[dim]):
        return lax.cumprod(x.astype(like.dtype), dim % x.ndim)
    total: Array = lax.associative_scan(jnp.multiply, x.astype(like.dtype), axis=dim % x.ndim)
    return total


@register("aten.histc")
def histc(x: Array, bins: int = 100, low: Scalar = 0, high: Scalar = 0) -> Array:
    x = at_least_float32(lax.stop_gradient(x))
    start, end = (x.min(), x.max()) if low == high else (jnp.asarray(low), jnp.asarray(high))
    start, end = start - (start == end), end + (start == end)
    places = jnp.minimum(((x - start) * bins / (end - start)).astype(jnp.int32), bins - 1)
    return jnp.zeros(bins, jnp.int32).at[places].add((x >= start) & (x <= end), mode="drop")


@register("aten.sort")
def sort(
    x: Array, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Array, Array]:
    order = jnp.argsort(lax.stop_gradient(x), dim, descending=descending, stable=True)
    return _with_position(x, order, dim, True)


@register("aten.topk")
def topk(
    x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Array, Array]:
    values, order = (lax.slice_in_dim(a, 0, k, axis=dim % x.ndim) for a in sort(x, dim, largest))
    return values, order
