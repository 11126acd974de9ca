"""Reading a checkpoint into the shape of a state, with never a second state alive."""

import dataclasses
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import jax

from treadle._pytrees import map_named, named_leaves
from treadle.run import _catalog, _frozen, _leaves, _record, _snapshot
from treadle.run._items import Damage
from treadle.run._logs import warn_of_lost_rows
from treadle.run._peers import Peers
from treadle.run._recipes import fitted_to
from treadle.run._refusals import offer_branch, refuse_differences
from treadle.run._snapshot import Snapshot
from treadle.run.stores import Store
from treadle.step import State, obeying_hyperparams
from treadle.weights import WeightSource

S = TypeVar("S")
_MAX_PATHS_SHOWN = 3


class Resumed(NamedTuple, Generic[S]):
    """Where a run goes on from. With no checkpoint, that is its first state and no host state.

    >>> import treadle
    >>> checkpoints = treadle.Checkpoints("run")
    >>> checkpoints.start_save({"step": 7}, {"offset": 90})
    >>> checkpoints.resume({"step": 0}, init=lambda: {"step": 0})
    Resumed(state={'step': 7}, step=7, host_state={'offset': 90})
    """

    state: S
    step: int
    host_state: dict[str, Any] | None


class Restore(Generic[S]):
    """One reading of a run's newest whole checkpoint.

    Attributes:
        damaged_steps: The newer checkpoints that were passed over.
        frozen_damaged: Whether the frozen weights had to come from the model instead.
    """

    def __init__(self, store: Store, template: S, init: Callable[[], S]) -> None:
        self._store, self._peers = store, Peers(store)
        self._template, self._init = template, init
        self.damaged_steps: list[int] = []
        self.frozen_damaged = False

    def run(self) -> Resumed[S] | None:
        """The checkpoint, or None if the run has none."""
        if not self._peers.on_leader(lambda: _catalog.saved_steps(self._store)):
            return None
        given = _frozen.fingerprints(self._given_frozen())
        found, self.damaged_steps = _catalog.read_newest(
            self._store, self._peers, lambda snapshot: self._read(snapshot, given)
        )
        if found is None:
            return None
        snapshot, arrays, damage = found
        if self._peers.first(damage is not None) is not None:
            warnings.warn(
                f"In {self._store.location}, {damage or 'the frozen weights are damaged.'} The "
                "model's frozen weights are the same as were saved, so the run goes on with those, "
                "and its next save stores them again.",
                stacklevel=2,
            )
            # `init` makes a whole state, so nothing else may be on the devices meanwhile.
            arrays.clear()
            arrays, self.frozen_damaged = self._given_frozen(), True
            rest = {p: x for p, x in named_leaves(self._template).items() if p not in arrays}
            arrays.update(_snapshot.read_arrays(fitted_to(snapshot, rest), rest))
        elif given and snapshot.frozen_item != _frozen.item_for(given):
            self._warn_if_changed(given, _frozen.fingerprints({p: arrays[p] for p in given}))
        if self._peers.rank == 0:
            warn_of_lost_rows(self._store, snapshot.log_sizes, snapshot.step)
        state = map_named(lambda path, _: arrays[path], self._template)
        return Resumed(
            self._with_new_hyperparams(state, snapshot), snapshot.step, snapshot.host_state
        )

    def _with_new_hyperparams(self, state: Any, snapshot: Snapshot) -> Any:
        """`inject_hyperparams` keeps its constants in the state, which would hide new ones."""
        if not isinstance(state, State):
            return state
        leaves = named_leaves(state)
        for path, value in state.hyperparams:
            # Format 1 does not say whether the program or an action of its own changed the value.
            if path not in snapshot.hyperparams and (stored := leaves[path].item()) != value:
                warnings.warn(
                    f"The optimizer was given {value:g} for {path}, but {self._store.location} "
                    f"holds {stored:g}, and goes on with that. " + offer_branch(self._store),
                    stacklevel=2,
                )
        began = dataclasses.replace(state, hyperparams=tuple(snapshot.hyperparams.items()))
        return obeying_hyperparams(began, state.hyperparams)

    def _given_frozen(self) -> dict[str, Any]:
        """The frozen weights of the model as it is now, if there are any and it can give them."""
        if not _frozen.frozen_leaves(self._template):
            return {}
        leaves = _frozen.frozen_leaves(self._init())
        usable = all(isinstance(x, jax.Array) and not x.is_deleted() for x in leaves.values())
        return leaves if usable else {}

    def _read(
        self, snapshot: Snapshot, given: Mapping[str, str]
    ) -> tuple[Snapshot, dict[str, Any], Damage | None]:
        """The arrays, without the frozen ones if those are damaged and the model can stand in."""
        like = named_leaves(self._template)
        source = fitted_to(snapshot, like)
        check_structure(self._store, source, like)
        arrays = _snapshot.read_arrays(source, {p: x for p, x in like.items() if p not in given})
        try:
            arrays.update(_snapshot.read_arrays(snapshot, {path: like[path] for path in given}))
        except Damage as damage:
            if damage.item != _frozen.item_for(given):
                raise
            return snapshot, arrays, Damage(damage.item, damage.problem)
        return snapshot, arrays, None

    def _warn_if_changed(self, given: Mapping[str, str], stored: Mapping[str, str]) -> None:
        if _record.has_trained_frozen_weights(_record.read_run(self._store)):
            return  # A branch was meant to take these from its parent.
        if changed := [path for path in given if given[path] != stored[path]]:
            shown = ", ".join(changed[:_MAX_PATHS_SHOWN]) + ", ..." * (
                len(changed) > _MAX_PATHS_SHOWN
            )
            warnings.warn(
                f"The model's frozen weights differ from those that {self._store.location} was "
                f"trained with, in {len(changed)} of {len(given)} arrays ({shown}). The run goes "
                "on with its own, and the model's are not used. To train on these, choose another "
                "run directory.",
                stacklevel=2,
            )


def check_structure(store: Store, source: WeightSource, like: Mapping[str, Any]) -> None:
    """Refuses stored arrays that differ from `like` in their paths, shapes or types."""
    stored = {path: _leaves.type_name(array) for path, array in source.arrays.items()}
    given = {path: _leaves.type_name(_leaves.describe(path, leaf)) for path, leaf in like.items()}
    refuse_differences(store, "a different state structure", stored, given)


def read_like(store: Store, source: WeightSource, tree: S, kept: Collection[str] = ()) -> S:
    """The arrays of `source`, matched by path into the structure and the placement of `tree`.

    At the paths in `kept`, the arrays of `tree` stay and nothing is read.
    """
    like = named_leaves(tree)
    source = fitted_to(source, like)
    check_structure(store, source, like)
    arrays = _snapshot.read_arrays(source, {p: x for p, x in like.items() if p not in kept})
    filled: S = map_named(arrays.get, tree)
    return filled
