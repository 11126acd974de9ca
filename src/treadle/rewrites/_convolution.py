"""Convolutions, and the convolutions that are their gradients, in forms that a CPU runs quickly."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives

from treadle.rewrites._fusion import held
from treadle.rewrites._geometry import Axis, axes_of, channels_last
from treadle.rewrites._grouped import depthwise, depthwise_kernel_gradient
from treadle.rewrites._interpreter import bind, maker_of
from treadle.rewrites._phases import by_phase
from treadle.rewrites._transposes import transposed

# A depthwise convolution becomes one slice per tap, so the program grows with the kernel.
_MAX_DEPTHWISE_TAPS = 49
# An array with more places than this is taken to be images, and no kernel.
_MAX_TAPS = 25


def convolution(eqn: Any, x: jax.Array, kernel: jax.Array) -> jax.Array | None:
    """Any convolution, as a matmul or as one that has its channels last.

    XLA picks that layout itself only outside loops, and is slow without it.
    """
    result = eqn.outvars[0].aval
    if 0 in (x.size, kernel.size, result.size) or not jnp.issubdtype(x.dtype, jnp.floating):
        return None
    out = eqn.params["dimension_numbers"].out_spec
    # Fused into the transposes and reshapes below, a producer would run slowly, and twice.
    x, kernel = held(x), _held_kernel(eqn, kernel)
    is_dense = eqn.params["feature_group_count"] == eqn.params["batch_group_count"] == 1
    form = _dense if is_dense else _grouped
    y = form(eqn, x, kernel, axes_of(eqn), [result.shape[axis] for axis in out[2:]])
    transpose = transposed if _has_taps_innermost(result.shape, out) else lax.transpose
    return transpose(y.astype(result.dtype), np.argsort((out[0], *out[2:], out[1])).tolist())


def transposed_convolution(eqn: Any, x: jax.Array, kernel: jax.Array) -> jax.Array | None:
    """`convolution` for the value alone: the original's gradients take fewer operations."""
    if max(eqn.params["lhs_dilation"], default=1) == 1:
        return None

    @jax.custom_jvp
    def convolve(x: jax.Array, kernel: jax.Array) -> Any:
        y = convolution(eqn, x, kernel)
        return bind(eqn, x, kernel) if y is None else y

    convolve.defjvps(
        lambda dx, _, x, kernel: bind(eqn, dx, kernel), lambda dk, _, x, kernel: bind(eqn, x, dk)
    )
    y: jax.Array = convolve(x, kernel)
    return y


def _held_kernel(eqn: Any, kernel: jax.Array) -> jax.Array:
    """An input's gradient reverses the kernel, which is slow along the axes that lie innermost."""
    rhs = eqn.params["dimension_numbers"].rhs_spec
    reversal = maker_of(eqn.invars[1], primitives.rev_p)
    if reversal is None or kernel.ndim - 1 not in reversal.eqn.params["dimensions"]:
        return held(kernel)
    order = (*rhs[2:], rhs[1], rhs[0])
    axes = [order.index(axis) for axis in reversal.eqn.params["dimensions"]]
    reversed_ = held(lax.rev(lax.transpose(held(reversal.inputs[0]), order), axes))
    return lax.transpose(reversed_, np.argsort(order).tolist())


def _dense(
    eqn: Any, x: jax.Array, kernel: jax.Array, axes: Sequence[Axis], sizes: Sequence[int]
) -> jax.Array:
    rhs = eqn.params["dimension_numbers"].rhs_spec
    taps, outputs = math.prod(kernel.shape[axis] for axis in rhs[2:]), math.prod(sizes)
    if all(axis == Axis(1, 1, 1, 0, 0) for axis in axes) and 1 in (taps, outputs):
        return _matmul(eqn, x, kernel, is_pointwise=taps == 1)
    x, kernel = _move_channels_last(eqn, x, kernel)
    is_plain = all(axis.stride == axis.kernel_dilation == 1 for axis in axes)
    if is_plain and any(axis.input_dilation > 1 for axis in axes):
        return (_swapped if taps > outputs else by_phase)(eqn, x, kernel, axes, sizes)
    return channels_last(eqn, x, *_without_idle_taps(x, kernel, axes, sizes))


def _grouped(
    eqn: Any, x: jax.Array, kernel: jax.Array, axes: Sequence[Axis], sizes: Sequence[int]
) -> jax.Array:
    x, kernel = _move_channels_last(eqn, x, kernel)
    groups = eqn.params["feature_group_count"]
    if groups > 1:
        is_small = math.prod(kernel.shape[:-2]) <= _MAX_DEPTHWISE_TAPS
        if is_small and groups == x.shape[-1] == kernel.shape[-1]:
            return depthwise(x, kernel, axes, sizes)
        return channels_last(eqn, x, kernel, axes, groups)
    groups = eqn.params["batch_group_count"]
    if math.prod(sizes) <= _MAX_DEPTHWISE_TAPS and groups == len(x) == kernel.shape[-1]:
        x, cotangent = jnp.swapaxes(x, 0, -1), jnp.moveaxis(kernel, -2, 0)
        return depthwise_kernel_gradient(x, cotangent, axes, sizes)
    # Groups of the batch, as in a kernel's gradient: one small convolution each.
    x = x.reshape(groups, -1, *x.shape[1:])
    kernel = jnp.moveaxis(kernel.reshape(*kernel.shape[:-1], groups, -1), -2, 0)
    y = lax.map(lambda pair: channels_last(eqn, pair[0], pair[1], axes), (x, kernel))
    return jnp.moveaxis(y, 0, -2).reshape(*y.shape[1:-1], -1)


def _without_idle_taps(
    x: jax.Array, kernel: jax.Array, axes: Sequence[Axis], sizes: Sequence[int]
) -> tuple[jax.Array, list[Axis]]:
    """Drops the taps that only ever meet padding, as deep in a network on small images."""
    trimmed = []
    for index, (axis, size) in enumerate(zip(axes, sizes, strict=True)):
        step, width = axis.kernel_dilation, kernel.shape[index]
        start = max(0, -(((size - 1) * axis.stride - axis.low) // step))
        stop = min(width, ((x.shape[1 + index] - 1) * axis.input_dilation + axis.low) // step + 1)
        if start >= stop:
            start, stop = 0, width
        kernel = lax.slice_in_dim(kernel, start, stop, axis=index)
        low, high = axis.low - start * step, axis.high - (width - stop) * step
        trimmed.append(dataclasses.replace(axis, low=low, high=high))
    return kernel, trimmed


def _move_channels_last(eqn: Any, x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, jax.Array]:
    lhs, rhs, _ = eqn.params["dimension_numbers"]
    # XLA avoids the other transposes by choosing its operands' layouts.
    is_stored = rhs[0] == 0 and _has_taps_innermost(kernel.shape, rhs)
    transpose = transposed if is_stored else lax.transpose
    return x.transpose(lhs[0], *lhs[2:], lhs[1]), transpose(kernel, (*rhs[2:], rhs[1], rhs[0]))


def _has_taps_innermost(shape: Sequence[int], spec: Sequence[int]) -> bool:
    return max(spec[:2]) == 1 and 1 < math.prod(shape[2:]) <= _MAX_TAPS


def _matmul(eqn: Any, x: jax.Array, kernel: jax.Array, *, is_pointwise: bool) -> jax.Array:
    """A kernel of one tap, or one that covers the whole input, as in the former's gradient."""
    lhs, rhs, _ = eqn.params["dimension_numbers"]
    dot = functools.partial(
        lax.dot_general,
        precision=eqn.params["precision"],
        preferred_element_type=eqn.params["preferred_element_type"],
    )
    if is_pointwise:
        x = lax.transpose(x, (lhs[0], *lhs[2:], lhs[1]))
        matrix = lax.squeeze(lax.transpose(kernel, rhs), range(2, kernel.ndim))
        return dot(x, matrix, (((x.ndim - 1,), (1,)), ((), ())))
    # The examples, which may be sharded, lead any merged axes, so that no data changes device.
    x = x.transpose(*lhs[1:], lhs[0]).reshape(x.shape[lhs[1]], -1, x.shape[lhs[0]])
    kernel = kernel.transpose(*rhs[1:], rhs[0]).reshape(*x.shape[:2], -1)
    if x.shape[1] >= 4 * max(x.shape[2], kernel.shape[2]):
        # One long sum would run on one core.
        y = dot(x, kernel, (((1,), (1,)), ((0,), (0,)))).sum(0)
    else:
        y = dot(lax.collapse(x, 0, 2), lax.collapse(kernel, 0, 2), (((0,), (0,)), ((), ())))
    return lax.expand_dims(y, range(1, len(lhs) - 1))


def _swapped(
    eqn: Any, x: jax.Array, kernel: jax.Array, axes: Sequence[Axis], sizes: Sequence[int]
) -> jax.Array:
    """The input slides over the kernel instead, which skips the zeros of its dilation."""
    spatial = tuple(range(1, len(axes) + 1))
    swapped = [
        Axis(1, 1, axis.input_dilation, size - 1 - axis.low, size - 1 - axis.high)
        for axis, size in zip(axes, sizes, strict=True)
    ]
    y = channels_last(eqn, jnp.moveaxis(kernel, -1, 0), jnp.moveaxis(x, 0, -1), swapped)
    return jnp.swapaxes(lax.rev(y, spatial), 0, -1)
