"""Many steps in one dispatch, over data that lives on the devices."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treadle._core.trees import without_text
from treadle._pytrees import PyTree
from treadle.feeds import BatchSizes, Feed, IndexedFeed, place_whole, take_apart
from treadle.rewrites import fusable
from treadle.step._costs import count_flops
from treadle.step._finite import note_start, start_of
from treadle.step._metrics import Metrics
from treadle.step._programs import Programs
from treadle.step._state import State, batch_sizes, steps_done, with_known_counts
from treadle.step._tally import Rows, stack_rows
from treadle.step._tokens import most_tokens

_MAX_DATA_BYTES = 2**29
_MAX_CHUNK_BYTES = 2**20
_MAX_CHUNK_STEPS = 256
_LOOPS_ON_DEVICE = ("cpu", "tpu")


class Fused:
    """Runs a chunk of steps as a loop whose trip count is an argument.

    One program serves every length of chunk, so timing never changes the bits. On a GPU the host
    would wait for such a loop's condition at every turn. There the program is the loop's body,
    and is dispatched once for each step, with no transfer or wait until the chunk ends.
    """

    def __init__(
        self, programs: Programs, data: IndexedFeed, arrays: PyTree, metrics: Metrics, flops: int
    ) -> None:
        self._programs, self._data, self._host_arrays = programs, data, arrays
        self._metrics, self._flops = metrics, flops
        self._size = len(data.indices(0))
        self.most_tokens = most_tokens(arrays, self._size)
        self._positions = np.arange(programs.layout.share.padded(self._size), dtype=np.int32)
        step_bytes = _bytes(metrics) + self._positions.nbytes
        self._capacity = max(1, min(_MAX_CHUNK_STEPS, _MAX_CHUNK_BYTES // step_bytes))
        # Whole rows are gathered faster than the same bytes under several axes.
        flat = jax.tree.map(lambda x: x.reshape(len(x), -1) if x.ndim > 2 else x, arrays)
        self._arrays = jax.device_put(flat, programs.layout.replicated)
        self._chunk: Callable[..., tuple[State, Rows]] = programs.jit_training(self._fused_steps)
        if programs.layout.platform not in _LOOPS_ON_DEVICE:
            self._turn, self._chunk = programs.jit_training(self._one_turn), self._dispatch_each

    @classmethod
    def if_possible(cls, programs: Programs, state: State, data: Feed) -> "Fused | None":
        """Decides from the data's size and the traced step, never from a stopwatch."""
        layout = programs.layout
        if jax.process_count() > 1 or jax.config.values["jax_disable_jit"]:
            return None
        if programs.sizer.automatic:  # It leaves no room on the devices for the data.
            return None
        copies = layout.mesh.size if layout.platform == "cpu" else 1
        if not isinstance(data, IndexedFeed) or (size := data.array_bytes) is None:
            return None
        if size * copies > _MAX_DATA_BYTES:
            return None
        layout.check_values(arrays := data.read_all())
        arrays, flags, _ = take_apart(without_text(arrays), layout)
        if flags is not None:
            return None
        first = place_whole(
            layout, jax.tree.map(lambda x: x[data.indices(0)], arrays), BatchSizes()
        )
        with jax.set_mesh(layout.mesh):
            traced = programs.pure_step.trace(state, first.fields, first.valid)
        metrics = traced.out_info[1]
        always_padded = first.size != len(first.valid)
        if not fusable(traced.jaxpr, layout.platform) or (
            always_padded and not metrics.per_example
        ):
            return None
        programs.warn_of_copies(state, first.size, len(first.valid))
        programs.compilations.note("the fused training steps", first.fields)
        programs.sizer.note(first.fields)
        return cls(programs, data, arrays, metrics, count_flops(traced.jaxpr, recomputed=False))

    def advance(self, state: State, limit: int, shift: int = 0) -> tuple[State, Rows]:
        """Runs between one and `limit` steps, and returns each step's metrics.

        A step's batch is the one that the data numbers `shift` higher.
        """
        start, sizes = (
            steps_done(state),
            batch_sizes(state).including(self._host_arrays, self._size),
        )
        indices = np.zeros((self._capacity, len(self._positions)), np.int32)
        counts = np.zeros(self._capacity, np.int32)
        steps = 0
        for step in range(start, start + min(limit, self._capacity)):
            ids = self._data.indices(step + shift)
            if len(ids) == len(self._positions):
                indices[steps] = ids
            elif self._metrics.per_example:
                indices[steps] = ids[self._positions % len(ids)]
            elif steps:
                break
            else:
                return self._run_unpadded(state, ids)
            counts[steps] = len(ids)
            steps += 1
        self._programs.model_flops += steps * self._flops
        at_start = start_of(state, None)
        with jax.set_mesh(self._programs.layout.mesh):
            state, totals = self._chunk(state, self._arrays, indices, counts, np.int32(steps))
        self._programs.compilations.release_memory()
        rows = jax.tree.map(lambda series: series[:steps], jax.device_get(totals))
        return note_start(with_known_counts(state, start + steps, sizes), at_start), rows

    def _run_unpadded(self, state: State, ids: Any) -> tuple[State, Rows]:
        batch = jax.tree.map(lambda x: x[ids], self._host_arrays)
        placed = place_whole(self._programs.layout, batch, BatchSizes(first=self._size))
        state, metrics = self._programs.train(state, placed)
        return state, stack_rows([metrics.totals])

    def _fused_steps(
        self, state: State, arrays: PyTree, indices: jax.Array, counts: jax.Array, steps: jax.Array
    ) -> tuple[State, Rows]:
        def body(i: jax.Array, carry: tuple[State, Rows]) -> tuple[State, Rows]:
            return self._one_step(*carry, i, arrays, indices, counts)

        state, rows = jax.lax.fori_loop(0, steps, body, (state, self._no_rows(jnp.zeros)))
        return dataclasses.replace(state, batch_size=jnp.int32(self._size)), rows

    def _dispatch_each(
        self, state: State, arrays: PyTree, indices: Any, counts: Any, steps: int
    ) -> tuple[State, Rows]:
        start = (np.int32(0), self._no_rows(np.zeros))
        done, indices, counts = jax.device_put(
            (start, indices, counts), self._programs.layout.replicated
        )
        for _ in range(steps):
            state, done = self._turn(state, done, arrays, indices, counts)
        return state, done[1]

    def _one_turn(
        self, state: State, done: tuple[jax.Array, Rows], *data: Any
    ) -> tuple[State, tuple[jax.Array, Rows]]:
        """`done` is how many of the chunk's steps have been made, and their metrics."""
        state, rows = self._one_step(state, done[1], done[0], *data)
        return dataclasses.replace(state, batch_size=jnp.int32(self._size)), (done[0] + 1, rows)

    def _one_step(
        self,
        state: State,
        rows: Rows,
        i: jax.Array,
        arrays: PyTree,
        indices: jax.Array,
        counts: jax.Array,
    ) -> tuple[State, Rows]:
        sharding = self._programs.layout.batch_sharding(len(self._positions))
        batch = jax.tree.map(functools.partial(_take, indices[i]), arrays, self._host_arrays)
        valid = jnp.arange(len(self._positions), dtype=jnp.int32) < counts[i]
        batch, valid = jax.lax.with_sharding_constraint((batch, valid), sharding)
        state, metrics = self._programs.pure_step(state, batch, valid)
        return state, jax.tree.map(lambda all, new: all.at[i].set(new), rows, metrics.totals)

    def _no_rows(self, zeros: Callable[..., Any]) -> Rows:
        rows: Rows = jax.tree.map(
            lambda x: zeros((self._capacity, *x.shape), x.dtype), self._metrics.totals
        )
        return rows


def _take(ids: jax.Array, flat: jax.Array, like: Any) -> jax.Array:
    return flat.at[ids].get(mode="promise_in_bounds").reshape(len(ids), *like.shape[1:])


def _bytes(tree: PyTree) -> int:
    return sum(int(np.prod(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))
