"""Several streamed steps in one dispatch.

XLA's CPU back end maps fresh scratch memory for each dispatch, and the page faults take up to a
third of a step. The turns of a loop share that memory.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from treadle._pytrees import PyTree
from treadle.feeds import Placed
from treadle.rewrites import fusable
from treadle.step._costs import count_flops
from treadle.step._finite import note_start, start_of
from treadle.step._metrics import Metric
from treadle.step._programs import Programs
from treadle.step._scalars import debugging
from treadle.step._state import State, batch_sizes, steps_done, with_known_counts

GROUP_STEPS = 8
# A smaller step has little scratch memory, which the allocator keeps for the next dispatch.
_MIN_FLOPS = 10**9
_MAX_BATCH_BYTES = 2**24

_Totals: TypeAlias = list[Mapping[str, Metric]]


class Groups:
    """Holds batches back until there are enough of one shape, and then trains on them in a loop.

    Whether a batch runs in the loop depends on that batch alone, and one program serves every
    length of group, so timing never changes the bits.
    """

    def __init__(self, programs: Programs) -> None:
        layout, self._programs = programs.layout, programs
        is_one_cpu = layout.platform == "cpu" and layout.mesh.size == 1
        self._is_possible = is_one_cpu and not programs.sizer.automatic
        self._run = programs.jit_training(self._grouped_steps, static_argnums=3)
        self._waiting: list[Placed] = []
        # By the kind of batch: the shapes of a step's totals, or None if it must run alone.
        self._totals: dict[Any, PyTree] = {}

    def add(self, state: State, placed: Placed, *, may_wait: bool) -> tuple[State, _Totals]:
        """Takes the next batch. Returns the totals of whatever steps that led it to run."""
        totals: _Totals = []
        joins = may_wait and self._is_possible and not debugging() and self._joins(state, placed)
        if self._waiting and not (joins and _kind(placed) == _kind(self._waiting[0])):
            state, totals = self.finish(state)
        if not joins:
            state, metrics = self._programs.train(state, placed)
            return state, [*totals, metrics.totals]
        self._waiting.append(placed)
        return self.finish(state) if len(self._waiting) == GROUP_STEPS else (state, totals)

    def finish(self, state: State) -> tuple[State, _Totals]:
        """Runs the batches that are waiting."""
        group, self._waiting = self._waiting, []
        if not group:
            return state, []
        first, end = group[0], steps_done(state) + len(group)
        sizes, at_start = (
            batch_sizes(state).including(first.fields, first.size),
            start_of(state, None),
        )
        batches = [(b.fields, b.valid) for b in group + [first] * (GROUP_STEPS - len(group))]
        with jax.set_mesh(self._programs.layout.mesh), self._programs.sizer.explaining():
            like = self._totals[_kind(first)]
            rows = jax.tree.map(lambda x: np.zeros((GROUP_STEPS, *x.shape), x.dtype), like)
            state, totals = self._run(state, batches, np.int32(len(group)), first.size, rows)
        self._programs.compilations.release_memory()
        return note_start(with_known_counts(state, end, sizes), at_start), totals[: len(group)]

    def drop(self) -> None:
        """Forgets the batches that are waiting."""
        self._waiting = []

    def _joins(self, state: State, placed: Placed) -> bool:
        if sum(x.nbytes for x in jax.tree.leaves(placed.fields)) > _MAX_BATCH_BYTES:
            return False
        with jax.set_mesh(self._programs.layout.mesh):
            if not self._programs.runs_as_is(state, placed):
                return False
            if (kind := _kind(placed)) not in self._totals:
                traced = self._programs.pure_step.trace(state, placed.fields, placed.valid)
                gains = count_flops(traced.jaxpr) >= _MIN_FLOPS and fusable(traced.jaxpr, "cpu")
                self._totals[kind] = traced.out_info[1].totals if gains else None
        return self._totals[kind] is not None

    def _grouped_steps(
        self, state: State, batches: Sequence[PyTree], steps: jax.Array, size: int, rows: PyTree
    ) -> tuple[State, _Totals]:
        self._programs.compilations.note("the training step", batches[0][0])
        self._programs.sizer.note(batches[0][0])
        stacked = jax.tree.map(lambda *each: jnp.stack(each), *batches)

        def body(i: jax.Array, carry: tuple[State, PyTree]) -> tuple[State, PyTree]:
            state, metrics = self._programs.pure_step(carry[0], *_row(stacked, i))
            return state, jax.tree.map(
                lambda all, new: all.at[i].set(new), carry[1], metrics.totals
            )

        state, rows = jax.lax.fori_loop(0, steps, body, (state, rows))
        state = dataclasses.replace(state, batch_size=jnp.maximum(state.batch_size, size))
        return state, [_row(rows, i) for i in range(GROUP_STEPS)]


def _kind(placed: Placed) -> Any:
    leaves, structure = jax.tree.flatten(placed.fields)
    return placed.size, structure, *((leaf.shape, leaf.dtype) for leaf in leaves)


def _row(tree: PyTree, index: jax.Array | int) -> PyTree:
    return jax.tree.map(lambda x: x[index], tree)
