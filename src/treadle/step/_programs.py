"""The compiled programs: one step, many steps, evaluation and prediction."""

import collections
import dataclasses
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treadle._core import activity
from treadle._pytrees import PyTree
from treadle.feeds import Placed
from treadle.parallel import Layout, peak_flops
from treadle.rewrites import compiler_options
from treadle.step._compilations import Compilations
from treadle.step._costs import count_flops
from treadle.step._finite import note_start, start_of
from treadle.step._metrics import Metrics
from treadle.step._predictions import Predictors
from treadle.step._scalars import Mode, PureStep
from treadle.step._sizing import Sizer
from treadle.step._stages import Stages
from treadle.step._state import State, batch_sizes, steps_done, with_known_counts
from treadle.step._tokens import count_tokens, most_tokens, note_token_bound

# Several simulated CPU devices deadlock when the host runs far ahead, and batches cost memory.
_MAX_IN_FLIGHT = 8
_QUEUE_IS_FULL = activity.step()


class Programs:
    """Compiles and runs the stages on a layout. Each is traced once per batch shape.

    Attributes:
        peak_flops: The most that the layout's devices can do in a second, if that is known.
        model_flops: The arithmetic of the steps so far. It is counted only if the peak is known.
    """

    def __init__(self, stages: Stages, layout: Layout, shardings: State, *, donate: bool) -> None:
        self.layout, self.compilations = layout, Compilations()
        options = compiler_options(stages.platform) if stages.platform else {}
        jit: Any = functools.partial(jax.jit, compiler_options=options or None)
        self.sizer = Sizer(stages, layout, shardings, self._trace)
        self._use_micro_batches(None)
        self._evaluation = PureStep(Stages.evaluate, stages)
        self.jit_training = functools.partial(
            jit, donate_argnums=(0,) if donate else (), out_shardings=(shardings, layout.replicated)
        )
        self._train = self.jit_training(self._train_step, static_argnums=(3, 4, 5))
        self._evaluate = jit(self._evaluate_step, static_argnums=4, out_shardings=layout.replicated)
        self.predictors = Predictors(stages, layout, jit, self.compilations)
        self._may_warn_of_copies = not stages.adapter.statistics_frozen
        self._latest_step: int | None = None
        self._in_flight: collections.deque[jax.Array] = collections.deque()
        self.peak_flops = (peak_flops(layout.mesh.devices.flat[0]) or 0) * layout.mesh.size or None
        self.model_flops = 0
        self._flops_by_shapes: dict[tuple[tuple[int, ...], ...], int] = {}

    @activity.step()
    def train(self, state: State, placed: Placed) -> tuple[State, Metrics]:
        step, sizes = steps_done(state), batch_sizes(state).including(placed.fields, placed.size)
        if self.sizer.automatic and step != self._latest_step:
            chosen = self.sizer.choose(state, placed.fields)
            if chosen != self._micro_batches:
                self._use_micro_batches(chosen)
        pure = self._training if placed.count else self._training_if_empty
        at_start = start_of(state, self._latest_step)
        with jax.set_mesh(self.layout.mesh), self.sizer.explaining():
            mode = pure.mode(state, placed)
            if self.peak_flops:
                self.model_flops += self._flops_of(state, placed)
            if mode == "as is":
                self.warn_of_copies(state, placed.size, len(placed.valid))
            state, metrics = self._train(
                state, placed.fields, placed.valid, mode, placed.size, pure
            )
            self._dispatched(metrics)
        self._latest_step = step + 1
        note_token_bound(metrics, most_tokens(placed.fields, len(placed.valid)))
        return note_start(with_known_counts(state, step + 1, sizes), at_start), metrics

    def evaluate(self, state: State, placed: Placed, index: int) -> Metrics:
        with jax.set_mesh(self.layout.mesh):
            mode = self._evaluation.mode(state, placed, np.int32(index))
            metrics: Metrics = self._evaluate(
                state, placed.fields, placed.valid, np.int32(index), mode
            )
        self._dispatched(metrics)
        return metrics

    def runs_as_is(self, state: State, placed: Placed) -> bool:
        """Whether `pure_step` trains on this batch as `train` would."""
        return bool(placed.count) and self._training.mode(state, placed) == "as is"

    def warn_of_copies(self, state: State, size: int, padded: int) -> None:
        """Warns once if the layout adds rows to every batch of a model that keeps statistics."""
        if size == padded or not self._may_warn_of_copies:
            return
        self._may_warn_of_copies = False
        if any(jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(state.model_state)):
            shards = self.layout.batch_shards
            warnings.warn(
                f"A batch of {size} does not divide over {shards} devices, so it is padded to "
                f"{padded} with copies of its rows. The loss ignores them, but BatchNorm does not. "
                f"Use a multiple of {shards}.",
                stacklevel=4,
            )

    def _use_micro_batches(self, count: int | None) -> None:
        self._micro_batches, stages = count, self.sizer.stages(count)
        self._training = PureStep(_train_and_count, stages)
        self._training_if_empty = PureStep(
            functools.partial(_train_and_count, may_be_empty=True), stages
        )
        self.pure_step = self._training.as_is

    def _trace(
        self, stages: Stages, state: State, batch: PyTree, valid: PyTree, size: int
    ) -> jax.stages.Traced:
        """The program that `train` runs, but not counted among the compilations."""
        program = self.jit_training(_train_step, static_argnums=(3, 4, 5))
        pure = PureStep(_train_and_count, stages)
        traced: jax.stages.Traced = program.trace(state, batch, valid, "as is", size, pure)
        return traced

    def _flops_of(self, state: State, placed: Placed) -> int:
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves(placed.fields))
        if shapes not in self._flops_by_shapes:
            traced = self.pure_step.trace(state, placed.fields, placed.valid)
            self._flops_by_shapes[shapes] = count_flops(traced.jaxpr, recomputed=False)
        return self._flops_by_shapes[shapes]

    def _train_step(
        self, state: State, batch: PyTree, valid: jax.Array, mode: Mode, size: int, pure: PureStep
    ) -> tuple[State, Metrics]:
        self.compilations.note("the training step", batch, mode)
        self.sizer.note(batch)
        return _train_step(state, batch, valid, mode, size, pure)

    def _evaluate_step(
        self, state: State, batch: PyTree, valid: jax.Array, index: jax.Array, mode: Mode
    ) -> Any:
        self.compilations.note("the evaluation step", batch, mode)
        return self._evaluation(mode, state, batch, valid, index)

    def _dispatched(self, metrics: Metrics) -> None:
        self.compilations.release_memory()
        self._in_flight.append(jax.tree.leaves(metrics.totals["count"])[0])
        if len(self._in_flight) > _MAX_IN_FLIGHT:
            with _QUEUE_IS_FULL:
                self._in_flight.popleft().block_until_ready()


def _train_step(
    state: State, batch: PyTree, valid: jax.Array, mode: Mode, size: int, pure: PureStep
) -> tuple[State, Metrics]:
    state, metrics = pure(mode, state, batch, valid)
    return dataclasses.replace(state, batch_size=jnp.maximum(state.batch_size, size)), metrics


def _train_and_count(
    stages: Stages, state: State, batch: PyTree, valid: jax.Array, may_be_empty: bool = False
) -> tuple[State, Metrics]:
    tokens = count_tokens(batch, valid)
    state, metrics = stages.train(state, batch, valid, may_be_empty)
    return state, dataclasses.replace(metrics, totals=tokens | metrics.totals)
