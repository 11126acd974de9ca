"""What `fit` returns."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax

from treadle.run import Checkpoints
from treadle.step import State, Step


@dataclasses.dataclass(frozen=True)
class Later:
    make: Callable[[], Any]


class _MadeOnFirstUse:
    """A field that takes a value, or a `Later` that makes it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, result: "Result | None", owner: type | None = None) -> Any:
        if result is None:
            raise AttributeError(self._name)  # Tells the dataclass that there is no default.
        if isinstance(value := vars(result)[self._name], Later):
            value = vars(result)[self._name] = value.make()
        return value

    def __set__(self, result: "Result", value: Any) -> None:
        vars(result)[self._name] = value


def final_models(step: Step, state: State, checkpoints: Checkpoints) -> tuple[Any, Any]:
    """The `model` and the `best_model` of a `Result`.

    A quantised model may not fit the devices once decoded, so that waits until it is asked for.
    Several processes must decode together, so they do it now.
    """
    if not step.storage.shrinks or jax.process_count() > 1:
        weights = step.weights(state)
        best = checkpoints.best_weights(weights, frozen=state.frozen)
        return step.build(weights), best and step.build(best)
    stored = step.weights(state, merged=False)
    like = step.storage.structure.unflatten(step.storage.plain.values()), stored[1]
    shardings = jax.tree.map(lambda x: x.sharding, like)
    on_host = checkpoints.best_weights(
        jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)
    )
    best_model = on_host and Later(lambda: step.build(jax.device_put(on_host, shardings)))
    return Later(lambda: step.build(stored)), best_model


@dataclasses.dataclass(frozen=True, repr=False)
class Result:
    """What `fit` returns. The models are copies in evaluation mode, and share frozen weights.

    Attributes:
        model: The model after the last step.
        best_model: The one that validated best, or None without validation.
        steps: How many steps the run has made in all.
        history: The rows of `metrics.jsonl`, as a list. A long log is parsed only if it is read.
        metrics: The results of `model` on each validation set, by name.
        resumed_from: The step that this call went on from, or None if it began the run.
        params_sha256: A digest of the trained parameters, to compare runs bit for bit.
        tokens: How many tokens the run has trained on in all, if its batches are text.
        finished: False if the time limit ended this call, and the same call would train on.

    >>> import numpy as np, optax, treadle
    >>> trainer = treadle.Trainer(0.0, optax.sgd(0.5), lambda w, x: (w - x) ** 2, progress=False)
    >>> result = trainer.fit([np.float32([3, 3])], steps=1)
    >>> float(result.model), result.history
    (3.0, [{'step': 1, 'split': 'train', 'epoch': 1, 'loss': 9.0, 'count': 2}])
    """

    model: _MadeOnFirstUse = _MadeOnFirstUse()
    best_model: _MadeOnFirstUse = _MadeOnFirstUse()
    steps: int  # type: ignore[misc]
    history: _MadeOnFirstUse = _MadeOnFirstUse()
    metrics: dict[str, Mapping[str, Any]]  # type: ignore[misc]
    resumed_from: int | None  # type: ignore[misc]
    params_sha256: str  # type: ignore[misc]
    tokens: int = 0
    finished: bool = True

    def __repr__(self) -> str:
        shown: tuple[str, ...] = ("steps", "metrics", "resumed_from", "params_sha256")
        shown += () if self.finished else ("finished",)
        return f"Result({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"
