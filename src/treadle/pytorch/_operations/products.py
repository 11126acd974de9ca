"""Matrix products.

A layer's product is one `dot_general` on its weight as stored, which is what lets adapters and
quantization find it in the traced program.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from treadle.pytorch._operations.table import Scalar, register


@register("aten.linear.default")
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    y = lax.dot_general(x, weight, (((x.ndim - 1,), (weight.ndim - 1,)), ((), ())))
    return y if bias is None else y + bias


@register("aten.matmul.default", "aten.mm", "aten.bmm")
def matmul(a: Array, b: Array) -> Array:
    # A product that sums over nothing, such as RoPE's angles, is exact in PyTorch.
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST if a.shape[-1] == 1 else None)


@register("aten.addmm")
def addmm(bias: Array, a: Array, b: Array, beta: Scalar = 1, alpha: Scalar = 1) -> Array:
    product = lax.dot_general(a, b, (((1,), (0,)), ((), ())))
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


@register("aten._grouped_mm", "transformers.grouped_mm_fallback")
def grouped_matmul(rows: Array, matrices: Array, ends: Array | None = None) -> Array:
    """Each run of rows by its own matrix, as in a mixture of experts."""
    if ends is None:
        return matmul(rows, matrices)
    return lax.ragged_dot(rows, matrices, jnp.diff(ends, prepend=0))


@register("aten.einsum.default")
def einsum(equation: str, operands: Sequence[Array], path: Any = None) -> Array:
    return jnp.einsum(equation.replace(" ", ""), *operands)
