"""Computing only the rows that a slice keeps.

A classifier reads the first token of its last layer. The other tokens need no queries there, no
feed-forward layer, and no gradients of either.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import lax
from jax.extend import core
from jax.extend.core import primitives

from treadle.rewrites._fusion import MIN_SIZE, on_one_device
from treadle.rewrites._interpreter import (
    ELEMENTWISE,
    Rules,
    Traced,
    at_source,
    bind,
    evaluate,
)

# A slice is followed if it keeps at most one row in this many.
_MIN_SAVING = 8


class _Rows(NamedTuple):
    axis: int
    start: int
    stop: int

    def of(self, x: jax.Array) -> jax.Array:
        return lax.slice_in_dim(x, self.start, self.stop, axis=self.axis)


# The rows of an array that are needed, or None for all of them.
_Need: TypeAlias = _Rows | None
# The operations that are needed. If one makes only some rows: those, and its inputs' rows.
_Plan: TypeAlias = list[tuple[core.JaxprEqn, _Need, Sequence[_Need]]]

_INLINE: Rules = {
    (primitives.jit_p,): lambda eqn, *inputs: evaluate(eqn.params["jaxpr"], _INLINE, *inputs)
}


def slice_early(traced: Traced) -> Traced:
    """A function of no arguments with the same values. Apply before differentiating."""
    if not (on_one_device() and any(map(_few_rows, traced.jaxpr.eqns))):
        return traced
    flat = jax.make_jaxpr(lambda: evaluate(traced, _INLINE))()
    plan = _plan(flat.jaxpr)
    if not any(rows and eqn.primitive is primitives.dot_general_p for eqn, rows, _ in plan):
        return traced
    return jax.make_jaxpr(functools.partial(_run, flat, plan))()


def _plan(jaxpr: core.Jaxpr) -> _Plan:
    needs: dict[Any, _Need] = dict.fromkeys(filter(_is_variable, jaxpr.outvars))
    plan: _Plan = []
    for eqn in reversed(jaxpr.eqns):
        if not eqn.effects and needs.keys().isdisjoint(eqn.outvars):
            continue
        rows = needs.get(eqn.outvars[0]) if len(eqn.outvars) == 1 else None
        inputs: Sequence[_Need]
        if kept := _few_rows(eqn):
            rows, inputs = None, [kept]
        elif rows and (axes := _input_axes(eqn, rows.axis)):
            inputs = [None if axis is None else rows._replace(axis=axis) for axis in axes]
        else:
            rows, inputs = None, [None] * len(eqn.invars)
        plan.append((eqn, rows, inputs))
        for atom, need in zip(eqn.invars, inputs, strict=True):
            if _is_variable(atom):
                needs[atom] = need if needs.get(atom, need) == need else None
    return plan[::-1]


def _run(traced: Traced, plan: _Plan) -> list[Any]:
    values = dict(zip(traced.jaxpr.constvars, traced.consts, strict=True))
    partial: set[core.Var] = set()

    def read(atom: Any, need: _Need = None) -> Any:
        value = values[atom] if _is_variable(atom) else atom.val
        return value if need is None or (_is_variable(atom) and atom in partial) else need.of(value)

    for eqn, rows, inputs in plan:
        with at_source(eqn):
            given = list(map(read, eqn.invars, inputs))
            outputs = given[0] if _few_rows(eqn) else bind(eqn, *given, **_shapes(eqn, rows))
        outputs = outputs if eqn.primitive.multiple_results else [outputs]
        values.update(zip(eqn.outvars, outputs, strict=True))
        partial.update(eqn.outvars if rows else ())
    return list(map(read, traced.jaxpr.outvars))


def _few_rows(eqn: core.JaxprEqn) -> _Need:
    """The rows that `eqn` keeps, if it is a slice of a large array along one axis."""
    if eqn.primitive is not primitives.slice_p or set(eqn.params["strides"] or ()) - {1}:
        return None
    before, after = _shape(eqn.invars[0]), _shape(eqn.outvars[0])
    axes = [axis for axis, size in enumerate(before) if after[axis] != size]
    if len(axes) != 1 or math.prod(before) < max(MIN_SIZE, _MIN_SAVING * math.prod(after)):
        return None
    (axis,) = axes
    return _Rows(axis, eqn.params["start_indices"][axis], eqn.params["limit_indices"][axis])


def _input_axes(eqn: core.JaxprEqn, axis: int) -> Sequence[int | None]:
    """For each input, its axis that becomes `axis`, if any. Empty if the rows may be mixed."""
    name, params, result = eqn.primitive.name, eqn.params, _shape(eqn.outvars[0])
    shapes = list(map(_shape, eqn.invars))
    if name in (*ELEMENTWISE, "stop_gradient"):
        return [axis if shape and shape[axis] == result[axis] else None for shape in shapes]
    if name in ("reduce_max", "reduce_or", "reduce_sum"):
        return [_others(shapes[0], params["axes"])[axis]]
    if name == "transpose":
        return [params["permutation"][axis]]
    if name == "broadcast_in_dim":
        places = zip(params["broadcast_dimensions"], shapes[0], strict=True)
        return [next((i for i, place in enumerate(places) if place == (axis, result[axis])), None)]
    if name == "reshape" and params["dimensions"] is None:
        wanted = math.prod(result[:axis]), result[axis]
        return [i for i, n in enumerate(shapes[0]) if (math.prod(shapes[0][:i]), n) == wanted][:1]
    if name == "dot_general":
        summed, batch = params["dimension_numbers"]
        left, right = (_others(shapes[i], (*summed[i], *batch[i])) for i in range(2))
        free = [(i, None) for i in left] + [(None, i) for i in right]
        axes: Sequence[int | None] = [*zip(*batch, strict=True), *free][axis]
        return axes
    return []


def _shapes(eqn: core.JaxprEqn, rows: _Need) -> dict[str, tuple[int, ...]]:
    """The parameter that states the shape of the result, if `eqn` has one and it changes."""
    if rows is None:
        return {}
    shape = list(_shape(eqn.outvars[0]))
    shape[rows.axis] = rows.stop - rows.start
    return dict.fromkeys(eqn.params.keys() & {"shape", "new_sizes"}, tuple(shape))


def _others(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(len(shape)) if axis not in axes]


def _shape(atom: Any) -> tuple[int, ...]:
    return tuple(atom.aval.shape)


def _is_variable(atom: Any) -> bool:
    return isinstance(atom, core.Var)
