"""Convolutions, and the convolutions that are their gradients, in forms that a CPU runs quickly."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from treadle.step._rewrites._interpreter import bind


@dataclasses.dataclass(frozen=True)
class _Axis:
    """How a convolution walks one spatial axis."""

    stride: int
    input_dilation: int
    kernel_dilation: int
    low: int
    high: int


def convolution(eqn: Any, x: jax.Array, kernel: jax.Array) -> jax.Array | None:
    """Any convolution, as a matmul or as one that has its channels last.

    XLA picks that layout itself only outside loops, and is slow without it.
    """
    params, shape = eqn.params, eqn.outvars[0].aval.shape
    if 0 in (*x.shape, *kernel.shape, *shape):
        return None
    lhs, rhs, out = params["dimension_numbers"]
    walk = [params[name] for name in ("window_strides", "lhs_dilation", "rhs_dilation")]
    axes = [_Axis(*steps, *sides) for *steps, sides in zip(*walk, params["padding"], strict=True)]
    sizes = [shape[axis] for axis in out[2:]]
    taps, outputs = math.prod(kernel.shape[axis] for axis in rhs[2:]), math.prod(sizes)
    is_dense = params["feature_group_count"] == params["batch_group_count"] == 1
    is_dense &= all(axis.stride == axis.kernel_dilation == 1 for axis in axes)
    is_transposed = any(axis.input_dilation > 1 for axis in axes)
    is_padded = any(axis.low or axis.high for axis in axes)

    if lhs[1] == 0:
        # A kernel's gradient. Its transposes are slow if their producers are fused into them.
        x, kernel = lax.optimization_barrier(x), lax.optimization_barrier(kernel)
    if is_dense and not is_transposed and not is_padded and 1 in (taps, outputs):
        y = _matmul(eqn, x, kernel, is_pointwise=taps == 1)
    else:
        x = lax.transpose(x, (lhs[0], *lhs[2:], lhs[1]))
        kernel = lax.transpose(kernel, (*rhs[2:], rhs[1], rhs[0]))
        if is_dense and is_transposed:
            y = (_swapped if taps > outputs else _by_phase)(eqn, x, kernel, axes, sizes)
        else:
            y = _direct(eqn, x, kernel, axes)
    return lax.transpose(y, np.argsort((out[0], *out[2:], out[1])).tolist())


def transposed_convolution(eqn: Any, x: jax.Array, kernel: jax.Array) -> jax.Array | None:
    """`convolution` for the value alone: the original's gradients are the better ones to rewrite."""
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
    x_axes, kernel_axes = zip(*sorted(zip(lhs[1:], rhs[1:], strict=True)), strict=True)
    return lax.expand_dims(dot(x, kernel, ((x_axes, kernel_axes), ((), ()))), range(1, x.ndim - 1))


def _direct(eqn: Any, x: jax.Array, kernel: jax.Array, axes: Sequence[_Axis]) -> jax.Array:
    last = len(axes) + 1
    image = (0, last, *range(1, last))
    y: jax.Array = bind(
        eqn,
        x,
        kernel,
        dimension_numbers=lax.ConvDimensionNumbers(
            image, (last, last - 1, *range(last - 1)), image
        ),
        window_strides=tuple(axis.stride for axis in axes),
        padding=tuple((axis.low, axis.high) for axis in axes),
        lhs_dilation=tuple(axis.input_dilation for axis in axes),
        rhs_dilation=tuple(axis.kernel_dilation for axis in axes),
    )
    return y


def _swapped(
    eqn: Any, x: jax.Array, kernel: jax.Array, axes: Sequence[_Axis], sizes: Sequence[int]
) -> jax.Array:
    """The input slides over the kernel instead, which skips the zeros of its dilation."""
    spatial = tuple(range(1, len(axes) + 1))
    swapped = [
        _Axis(1, 1, axis.input_dilation, size - 1 - axis.low, size - 1 - axis.high)
        for axis, size in zip(axes, sizes, strict=True)
    ]
    y = _direct(eqn, jnp.moveaxis(kernel, -1, 0), jnp.moveaxis(x, 0, -1), swapped)
    return jnp.swapaxes(lax.rev(y, spatial), 0, -1)


def _by_phase(
    eqn: Any, x: jax.Array, kernel: jax.Array, axes: Sequence[_Axis], sizes: Sequence[int]
) -> jax.Array:
    """A transposed convolution as a plain one with a set of channels per output phase."""
    rank = len(axes)
    plain, widths, split = [], [], []
    for axis, size, length, width in zip(axes, sizes, x.shape[1:], kernel.shape, strict=False):
        step = axis.input_dilation
        low = axis.low // step
        before = step - 1 - axis.low % step
        taps = -(-(before + width) // step)
        # Tap t of phase p reads kernel[t * step + axis.low % step - p].
        widths.append((before, taps * step - before - width))
        split += [taps, step]
        plain.append(_Axis(1, 1, 1, low, -(-size // step) + taps - 1 - length - low))
    kernel = jnp.pad(kernel, [*widths, (0, 0), (0, 0)]).reshape(*split, *kernel.shape[-2:])
    phases = tuple(range(1, 2 * rank, 2))
    kernel = lax.rev(kernel, phases).transpose(*range(0, 2 * rank + 1, 2), *phases, 2 * rank + 1)
    steps, channels = split[1::2], kernel.shape[-1]
    y = _direct(eqn, x, kernel.reshape(*kernel.shape[: rank + 1], -1), plain)
    blocks = y.shape[1:-1]
    y = y.reshape(y.shape[0], *blocks, *steps, channels)
    interleaved = itertools.chain(*((1 + i, 1 + rank + i) for i in range(rank)))
    y = y.transpose(0, *interleaved, 2 * rank + 1)
    y = y.reshape(y.shape[0], *(b * s for b, s in zip(blocks, steps, strict=True)), channels)
    return y[:, *(slice(size) for size in sizes)]
