"""Which rules and options each back end gets. Rules for speed were measured on the CPU only."""

from collections.abc import Callable
from platform import machine
from typing import Any

import jax
from jax.extend.core import primitives

from treadle.rewrites._activations import recompute_activations
from treadle.rewrites._arithmetic import bias_correction, narrow_matmul
from treadle.rewrites._channels import keep_channels_last
from treadle.rewrites._convolution import convolution, transposed_convolution
from treadle.rewrites._fusion import computed_once, finished, shared_arrays
from treadle.rewrites._geometry import is_fast_in_loops
from treadle.rewrites._interpreter import P, Rules, T, Traced, equations, first_of, rewrite
from treadle.rewrites._normalisation import centre_and_scale
from treadle.rewrites._pooling import max_pool_gradient
from treadle.rewrites._products import product
from treadle.rewrites._remat import keep_recomputation
from treadle.rewrites._slices import slice_early

_BEFORE_DIFFERENTIATION: Rules = {
    (primitives.conv_general_dilated_p,): transposed_convolution,
    (primitives.sub_p, primitives.mul_p): centre_and_scale,
}
_AFTER_DIFFERENTIATION: Rules = {
    (primitives.conv_general_dilated_p,): convolution,
    (primitives.select_and_scatter_add_p,): max_pool_gradient,
    (primitives.dot_general_p,): first_of(narrow_matmul, product),
    (primitives.sin_p,): computed_once,
    (primitives.cos_p,): computed_once,
    (primitives.jit_p,): bias_correction,
    (primitives.remat_p,): lambda *args: keep_recomputation(_AFTER_DIFFERENTIATION, *args),
}


def rewrite_before_grad(fn: Callable[P, T], platform: str) -> Callable[P, T]:
    """`fn` with cheaper equivalents of what `platform` runs badly. Apply before differentiating."""
    if platform != "cpu":
        return recompute_activations(fn)
    if not _has_rules(platform):
        return fn
    return rewrite(fn, _BEFORE_DIFFERENTIATION, prepare=_prepare, reuses_bodies=True)


def rewrite_after_grad(fn: Callable[P, T], platform: str) -> Callable[P, T]:
    """`fn`, already differentiated, with gradients that are fast inside a loop and outside one."""
    if not _has_rules(platform):
        return fn
    return rewrite(fn, _AFTER_DIFFERENTIATION, shared_arrays, reuses_bodies=True)


def before_update(grads: T, platform: str) -> T:
    """`grads`, in the form from which `platform` updates the weights fastest."""
    return finished(grads) if _has_rules(platform) else grads


def fusable(traced: Traced, platform: str) -> bool:
    """Whether a traced step keeps its speed and its bits as the body of a loop."""
    convolutions = [e for e in equations(traced) if e.primitive.name == "conv_general_dilated"]
    if platform != "cpu" or not convolutions:
        return True
    # Under JAX 0.10 a convolutional step rounds differently in a loop.
    return jax.__version_info__ >= (0, 12) and all(map(is_fast_in_loops, convolutions))


def compiler_options(platform: str) -> dict[str, Any]:
    """XLA options for compiling a step."""
    if platform != "cpu" or machine().lower() not in ("x86_64", "amd64"):
        return {}
    # YNNPACK keeps reductions and matmuls, but loses convolutions to Eigen, which is faster.
    kept = "LIBRARY_FUSION_TYPE_REDUCE,LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    return {"xla_cpu_experimental_ynn_fusion_type": kept}


def _prepare(traced: Traced) -> Traced:
    return keep_channels_last(slice_early(traced))


def _has_rules(platform: str) -> bool:
    # The rules leave sharding to the compiler, which explicit mesh axes do not allow.
    return platform == "cpu" and not jax.sharding.get_abstract_mesh().explicit_axes
