"""Keeping the channels last from one convolution to the next, in a model that has them first.

XLA's convolutions have them last, so it would transpose every image on its way into and out of
each one. Here the layers in between take that order too, and their gradients follow.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import primitives

from treadle.rewrites._interpreter import ELEMENTWISE, Rules, Traced, bind, equations, evaluate

_Item = TypeVar("_Item")

# The parameters that have an entry for each axis.
_BY_AXIS = {
    "pad": ("padding_config",),
    **dict.fromkeys(
        ("reduce_window_max", "reduce_window_sum"),
        ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"),
    ),
}


def keep_channels_last(traced: Traced) -> Traced:
    """A function of no arguments with the same values. Apply before differentiating."""
    orders = (e.params["permutation"] for e in equations(traced) if e.primitive.name == "transpose")
    if not any(map(_moves_channels_first, orders)):
        return traced
    return jax.make_jaxpr(lambda: evaluate(traced, _Images().rules))()


class _Images:
    """The rules for one trace, and the arrays that they know with their channels last.

    Each rule returns its result with the channels first, and XLA drops that if nothing reads it.
    """

    def __init__(self) -> None:
        # By the id of an array: the array, which keeps the id its own, and its other form.
        self._known: dict[int, tuple[jax.Array, jax.Array]] = {}
        by_name: dict[str, Callable[..., Any]] = {
            **dict.fromkeys((*ELEMENTWISE, *_BY_AXIS, "concatenate"), self._follow),
            "reduce_sum": self._sum,
            "jit": self._inline,
        }
        self.rules: Rules = {
            (getattr(primitives, f"{name}_p"),): functools.partial(self._if_known, rule)
            for name, rule in by_name.items()
        } | {(primitives.transpose_p,): self._transpose}

    def _if_known(self, rule: Callable[..., Any], eqn: core.JaxprEqn, *inputs: Any) -> Any:
        return rule(eqn, *inputs) if any(id(x) in self._known for x in inputs) else None

    def _transpose(self, eqn: core.JaxprEqn, x: jax.Array) -> jax.Array | None:
        order = tuple(eqn.params["permutation"])
        if id(x) in self._known and order == _moved(range(x.ndim)):
            return self._known[id(x)][1]
        return self._first(x) if _moves_channels_first(order) else None

    def _follow(self, eqn: core.JaxprEqn, *inputs: Any) -> jax.Array:
        changes: dict[str, Any] = {
            name: _moved(eqn.params[name]) for name in _BY_AXIS.get(eqn.primitive.name, ())
        }
        if eqn.primitive is primitives.concatenate_p:
            changes["dimension"] = _moved(range(inputs[0].ndim)).index(eqn.params["dimension"])
        return self._first(bind(eqn, *map(self._last, inputs), **changes))

    def _sum(self, eqn: core.JaxprEqn, x: jax.Array) -> jax.Array | None:
        """The axes that are left keep their order, unless they are channels and positions."""
        summed, order = eqn.params["axes"], _moved(range(x.ndim))
        if 1 not in summed and not set(range(2, x.ndim)) <= set(summed):
            return None
        total: jax.Array = bind(eqn, self._last(x), axes=tuple(sorted(map(order.index, summed))))
        return total

    def _inline(self, eqn: core.JaxprEqn, *inputs: Any) -> list[Any]:
        return evaluate(eqn.params["jaxpr"], self.rules, *inputs)

    def _first(self, x: jax.Array) -> jax.Array:
        first = jnp.moveaxis(x, -1, 1)
        self._known[id(first)] = first, x
        return first

    def _last(self, x: Any) -> Any:
        if id(x) in self._known:
            return self._known[id(x)][1]
        return jnp.moveaxis(x, 1, -1) if jnp.ndim(x) else x


def _moves_channels_first(order: Sequence[int]) -> bool:
    return len(order) > 3 and _moved(order) == tuple(range(len(order)))


def _moved(items: Sequence[_Item]) -> tuple[_Item, ...]:
    """One item for each axis, with that of the channels moved from second to last."""
    return (items[0], *items[2:], items[1])
