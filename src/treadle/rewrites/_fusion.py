"""Which arrays XLA must compute whole, and not again inside each of the loops that read them."""

import collections
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from treadle.rewrites._interpreter import T, bind, equations

# Smaller arrays stay in the cache, where it matters little how they are read.
MIN_SIZE = 2**15
_PRODUCTS = ("dot_general", "conv_general_dilated")
_VIEWS = ("reshape", "transpose", "squeeze")
_MAX_SOURCES = 2


def held(arrays: T) -> T:
    """`arrays`, all computed before anything reads one. JAX 0.10 fuses across this regardless."""
    result: T = jax.lax.optimization_barrier(arrays)
    return result


def laid_out(arrays: T) -> T:
    """`held`, and in row-major order: XLA may otherwise choose any order for several axes."""
    flat = held(jax.tree.map(lambda x: x.ravel(), arrays))
    result: T = jax.tree.map(lambda x, like: x.reshape(like.shape), flat, arrays)
    return result


def on_one_device() -> bool:
    """Whether no array is split, so that merging axes cannot make data move between devices."""
    return bool(jax.sharding.get_abstract_mesh().size <= 1)


def on_one_cpu() -> bool:
    """Whether what is being traced is for a mesh of one CPU device, as a step's may be."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return on_one_device() and device is not None and device.device_kind == "cpu"


def finished(grads: T) -> T:
    """`grads`, with the whole backward pass over before any weight changes.

    XLA copies a weight that it might update while that pass still reads it. It would also fuse a
    gradient's transpose into each of the optimizer's passes.
    """
    is_large = any(grad.size >= MIN_SIZE for grad in jax.tree.leaves(grads))
    return laid_out(grads) if is_large and on_one_device() else grads


def computed_once(eqn: core.JaxprEqn, x: jax.Array) -> jax.Array:
    """XLA takes a sine to be cheap, and would compute rotary tables again for every head."""
    result: jax.Array = held(bind(eqn, x))
    return result


def shared_arrays(jaxpr: core.Jaxpr) -> dict[Any, Callable[[Any], Any]]:
    """Holds each array with several readers that a product needs whole, or that is made of many.

    XLA copies cheap operations into all their readers. Along a residual stream, every layer would
    then add up the gradients of all the later ones.
    """
    readers = collections.Counter(v for eqn in jaxpr.eqns for v in set(_large(eqn.invars)))
    whole: set[core.Var] = set()
    for eqn in reversed(jaxpr.eqns):
        name = eqn.primitive.name
        if name in _PRODUCTS or (name in _VIEWS and eqn.outvars[0] in whole):
            whole.update(_large(eqn.invars))
    sources: dict[core.Var, set[core.Var]] = {}
    chosen = []
    for eqn in filter(_is_fused, jaxpr.eqns):
        made_of = set().union(*(sources.get(var, {var}) for var in _large(eqn.invars)))
        for var in _large(eqn.outvars):
            is_view = eqn.primitive.name in _VIEWS and eqn.invars[0] not in sources
            if readers[var] > 1 and not is_view and (var in whole or len(made_of) > _MAX_SOURCES):
                chosen.append(var)
            elif not is_view:
                sources[var] = made_of
    return dict.fromkeys(chosen, held)


def _large(atoms: list[Any]) -> list[core.Var]:
    variables = (atom for atom in atoms if isinstance(atom, core.Var))
    return [v for v in variables if math.prod(getattr(v.aval, "shape", ())) >= MIN_SIZE]


def _is_fused(eqn: core.JaxprEqn) -> bool:
    inside = (inner for body in core.jaxprs_in_params(eqn.params) for inner in equations(body))
    apart = (*_PRODUCTS, "scan", "while", "cond", "optimization_barrier", "scatter-add")
    return not any(each.primitive.name in apart for each in (eqn, *inside))
