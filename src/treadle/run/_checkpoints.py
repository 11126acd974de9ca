"""`Checkpoints`: saving in the background, and restoring only what is whole and fits."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from treadle._core.errors import TreadleError, require_count
from treadle._pytrees import PyTree
from treadle.run import _catalog, _logs, _record
from treadle.run._catalog import BEST, CHECKPOINTS
from treadle.run._json import strict_json
from treadle.run._peers import Peers
from treadle.run._refusals import refuse_differences
from treadle.run._restore import Restore, Resumed, read_like
from treadle.run._save import Save
from treadle.run._snapshot import Snapshot
from treadle.run._writer import Writer
from treadle.run.stores import BucketStore, DiskStore, PathLike, Store, open_store
from treadle.step import State, check_alive, check_finite, steps_done

S = TypeVar("S")

_OWN_NAMES = (
    *_logs.LOGS,
    CHECKPOINTS,
    BEST,
    "report.html",
    "report.npz",
    "report-review.json",
    "valid-hashes.bin",
    "valid-files.txt",
)


class Checkpoints:
    """The checkpoints of one run directory.

    A checkpoint counts only once it is whole and synced, and each of its files is checked against
    its checksum as it is read. With several processes, all must make the same calls, and all must
    see the same files. Each then writes and reads only its own shards. `treadle.Checkpoints`
    adds what the loop keeps on the host.

    Args:
        run_dir: The run directory, made on the first save: a folder, a URL or a store.
        keep: How many of the latest checkpoints to keep. The best is kept besides.
        keep_every_steps: The checkpoints of its multiples are kept too, for good.
        settings: JSON values that must be unchanged for the run to continue, such as
            `step.settings`. A top-level key is compared only where both runs give it.
    """

    def __init__(
        self,
        run_dir: PathLike | Store,
        *,
        keep: int = 3,
        keep_every_steps: int | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.store = open_store(run_dir)
        self.run_dir: Path | str | None = None
        if isinstance(self.store, DiskStore):
            self.run_dir = self.store.folder
        elif isinstance(self.store, BucketStore):
            self.run_dir = self.store.location
        if keep_every_steps is not None:
            keep_every_steps = require_count("keep_every_steps", keep_every_steps)
        self.keep_every_steps = keep_every_steps
        self.retention = _catalog.Retention(require_count("keep", keep), keep_every_steps)
        self._settings = dict(settings or {})
        self._peers, self._writer = Peers(self.store), Writer.of(self.store)
        self._damaged_steps: list[int] = []
        self._frozen_damaged = False
        self._best_verified = False
        self._recorded = False
        self._details: dict[str, Any] = {}

    @property
    def saving(self) -> bool:
        """Whether this process is still at work on a save. Process 0 is the last to finish."""
        return self._writer.saving

    def steps(self) -> list[int]:
        """The saved steps, oldest first."""
        self.wait()
        return self._peers.on_leader(lambda: _catalog.saved_steps(self.store))

    def resume(self, template: S, init: Callable[[], S]) -> Resumed[S]:
        """The newest whole checkpoint, or else `init()`, with never two states alive.

        Args:
            template: The state's structure, as arrays or as `ShapeDtypeStruct`s with shardings.
            init: Makes the first state. It is also called to compare frozen weights with the run's.
        """
        self.wait()
        self._peers.on_leader(self._check_record)
        restore = Restore(self.store, template, init)
        resumed = restore.run() or Resumed(init(), 0, None)
        self._damaged_steps, self._frozen_damaged = restore.damaged_steps, restore.frozen_damaged
        if self._writer.locked:
            _logs.rewind(self.store, _logs.SAMPLES, resumed.step)
        return resumed

    def start_save(
        self,
        state: Any,
        host_state: Mapping[str, Any] | None = None,
        *,
        on_failure: Callable[[Exception], None] | None = None,
    ) -> None:
        """Copies `state` to the host, and leaves it to be written while training goes on.

        Args:
            host_state: What `resume` is to give back beside the state. Process 0's is stored.
            on_failure: Called from another thread with the error, if the save fails.
        """
        self._prepare(state)
        step = steps_done(state)
        latest = max(self._peers.on_leader(lambda: _catalog.saved_steps(self.store)), default=0)
        if step < latest:
            raise TreadleError(
                f"Cannot save step {step}: {self.store.location} already holds step {latest}. Call "
                f"restore() before training, to continue that run. {_record.AFRESH}"
            )
        item, renew = _catalog.item_of(step), self._frozen_damaged
        save = Save(self.store, item, state, host_state=host_state, renew_frozen=renew)
        save.start(self._writer, self.retention, on_failure)
        self._frozen_damaged = False

    def save_best(
        self, state: Any, results: Mapping[str, Any], *, weights_only: bool = False
    ) -> None:
        """Starts replacing the best checkpoint, which has `results` beside it as JSON.

        With `weights_only`, it serves `best_weights` and `treadle.load` but not `restore_best`.
        """
        self._prepare(state)
        described = strict_json({**results, "step": steps_done(state)})
        renew = self._frozen_damaged
        save = Save(
            self.store,
            # To commit it as the best would delete the last one, which a roll-back may need.
            _catalog.earlier_best(steps_done(state)) if self.retention.reach else BEST,
            state,
            results=described,
            weights_only=weights_only,
            renew_frozen=renew,
        )
        save.start(self._writer, self.retention, None)
        self._frozen_damaged, self._best_verified = False, True

    def best_results(self) -> dict[str, Any] | None:
        """What was saved with the best checkpoint, if there is one."""

        def read(snapshot: Snapshot) -> dict[str, Any]:
            # Damage is better found when a run starts than when it ends and needs the weights.
            if not self._best_verified:
                snapshot.verify_weights(self._peers)
            return snapshot.results()

        self.wait()
        results = _catalog.read_best(self.store, self._peers, read)
        self._best_verified = results is not None
        return results

    def best_weights(
        self, like: tuple[PyTree, PyTree], *, frozen: Collection[str] = ()
    ) -> tuple[PyTree, PyTree] | None:
        """The best checkpoint's parameters and model state for evaluation, placed as `like` is.

        Nothing else is read. It is None if there is no best checkpoint. The parameters at the paths
        in `frozen` are not read either, but shared with `like`.
        """
        self.wait()
        tree = {"params": like[0], "model_state": like[1]}
        kept = {f"params/{path}" for path in frozen}
        found = _catalog.read_best(
            self.store, self._peers, lambda best: read_like(self.store, best.weights, tree, kept)
        )
        return None if found is None else (found["params"], found["model_state"])

    def restore_best(self, state: S) -> S:
        """The best checkpoint, placed as `state` is."""
        self.wait()
        best = _catalog.read_best(
            self.store, self._peers, lambda x: read_like(self.store, x, state)
        )
        if best is None:
            raise TreadleError(f"{self.store.location} has no best checkpoint: none was evaluated.")
        return best

    def raise_failure(self) -> None:
        """Raises the error of a save that has failed in this process. It never waits."""
        self._writer.raise_failure()

    def wait(self) -> None:
        """Returns once the last save is on the disk, or raises its error."""
        self._writer.wait()

    def lock(self) -> None:
        """Becomes the run's one writer, as the first save would."""
        self._peers.on_leader(self._lock)

    def annotate(self, **details: Any) -> None:
        """Adds details to `run.json`."""
        self._peers.on_leader(lambda: self._write_record(details))

    @contextlib.contextmanager
    def reserved(self) -> Iterator[None]:
        """Holds the whole run, logs and report too, against this process as well as others."""

        def claim() -> None:
            if _record.read_run(self.store) is None:
                _record.check_unused(self.store, _OWN_NAMES)
            self._lock()

        if self._writer.reserved:
            raise self._writer.in_use()
        self._peers.on_leader(claim)
        self._writer.reserved = True
        try:
            yield
            self.wait()
        except Exception:
            self._writer.abandon()
            raise
        finally:
            self._writer.reserved = False
            self._writer.unlock()

    def close(self) -> None:
        """Waits, and lets another process write. Exiting does the same."""
        try:
            self.wait()
        finally:
            self._writer.unlock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object = None, *_: object) -> None:
        if kind is None:
            self.close()
        else:  # The other processes may not have this error, so nothing is exchanged with them.
            self._writer.abandon()
            self._writer.unlock()

    def _prepare(self, state: Any) -> None:
        self.wait()
        if isinstance(state, State):
            check_finite(check_alive(state))
        self._peers.on_leader(self._make_room)

    def _make_room(self) -> None:
        if not (self._recorded and self._writer.locked):
            self._lock()
            self.retention = self.retention.honouring(self._check_record(), self.store)
            # The record names the new format before any checkpoint is in it, so that an older
            # Treadle stops instead of taking those checkpoints for damaged ones.
            self._write_record({"format": _record.FORMAT, **self.retention.as_recorded()})
            self._recorded = True
        while self._damaged_steps:
            _catalog.set_aside(self.store, self._damaged_steps.pop())

    def _check_record(self) -> dict[str, Any]:
        """The record to build on: empty unless the run has saved progress."""
        record = _record.read_run(self.store)
        if record is None:
            _record.check_unused(self.store, (CHECKPOINTS, BEST))
        if record is None or not _catalog.has_progress(self.store):
            return {}
        shared = [key for key in self._settings if key in record["settings"]]
        stored, given = (
            {key: s[key] for key in shared} for s in (record["settings"], self._settings)
        )
        refuse_differences(self.store, "different settings", stored, given)
        return record

    def _lock(self) -> None:
        self._check_record()
        if not self._writer.locked:
            self._writer.lock()
            try:
                _catalog.tidy(self.store)
            except TreadleError:
                self._writer.unlock()
                raise

    def _write_record(self, details: Mapping[str, Any]) -> None:
        self._lock()
        record = self._check_record()
        self._details.update(details)
        settings = {**record.get("settings", {}), **self._settings}
        _record.write_run(self.store, settings, {**record, **self._details})
