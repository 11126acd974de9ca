"""From example ids to one batch: read, decode, cache, transform, collate."""

import hashlib
import itertools
import logging
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

import numpy as np

from treadle._errors import TreadleError
from treadle.data._records import Damaged
from treadle.data._source import Source
from treadle.data._transforms import CenterCrop, Resize, Transform
from treadle.data._tree import Array, copy_arrays, named_leaves, stack

_LOG = logging.getLogger("treadle")
# Enough to spread the cost of a read, few enough that full-size photos never pile up.
_READ_AT_ONCE = 16
_MAX_DAMAGED_IN_A_ROW = 1000


class _Cache:
    """Keeps what comes first until the budget is spent.

    Every epoch reads every example once, so evicting one for another would gain nothing.
    """

    def __init__(self, budget_bytes: int) -> None:
        self.examples: dict[int, Any] = {}
        self.free_bytes = budget_bytes
        self._lock = threading.Lock()

    def offer(self, index: int, example: Any) -> None:
        # A copy owns its memory, where a crop would keep the whole image alive.
        example = copy_arrays(example)
        entry_bytes = 100 + sys.getsizeof(example)
        size_bytes = entry_bytes + sum(sys.getsizeof(leaf) for _, leaf in named_leaves(example))
        with self._lock:
            if size_bytes > self.free_bytes:
                self.free_bytes = 0
            elif index not in self.examples:
                self.examples[index] = example
                self.free_bytes -= size_bytes


class Pipeline:
    """Makes batches. Each is a pure function of the epoch and the ids, in any thread."""

    def __init__(
        self,
        source: Source,
        seed: int,
        transforms: Sequence[Transform],
        collate: Callable[[list[Any]], Any] | None,
        cache_bytes: int,
    ) -> None:
        self.source, self._seed, self._collate = source, seed, collate
        self.gathers = not transforms and collate is None and source._all_arrays is not None
        self.skipped: dict[int, str] = {}
        # What comes before the first random or user-written transform is the same every epoch.
        self._fixed = [
            *itertools.takewhile(lambda t: isinstance(t, Resize | CenterCrop), transforms)
        ]
        self._varying = transforms[len(self._fixed) :]
        self._cache = _Cache(cache_bytes if source.channels else 0)

    def batch(self, epoch: int, ids: Array, closed: threading.Event) -> tuple[Any, Array]:
        """Returns the batch, and for each row whether it is the example asked for."""
        valid = np.ones(len(ids), bool)
        if self.gathers:
            return self.source._gather(ids), valid
        wanted: list[int] = ids.tolist()
        rng = np.random.Generator(np.random.PCG64(0))
        ready = {}
        for index, example in self._decoded(list(dict.fromkeys(wanted))):
            if isinstance(example, Damaged):
                example = self._stand_in(index, example)
                valid[ids == index] = False
            if self._varying:
                _reseed(rng, self._seed, epoch, index)
                example = self._apply(self._varying, example, rng, index)
            if closed.is_set():
                raise CancelledError
            ready[index] = example
        examples = [ready[index] for index in wanted]
        if self._collate is not None:
            return self._collate([copy_arrays(example) for example in examples]), valid
        return stack(examples, lambda position: self.source.name(wanted[position])), valid

    def _decoded(self, indices: list[int]) -> Iterator[tuple[int, Any]]:
        missing = []
        for index in indices:
            if index in self._cache.examples:
                yield index, self._cache.examples[index]
            else:
                missing.append(index)
        for at in range(0, len(missing), _READ_AT_ONCE):
            some = missing[at : at + _READ_AT_ONCE]
            for index, example in zip(some, self.source._examples(some), strict=True):
                if not isinstance(example, Damaged):
                    example = self._apply(self._fixed, example, None, index)
                    if self._cache.free_bytes:
                        self._cache.offer(index, example)
                yield index, example

    def _apply(self, transforms: Sequence[Transform], example: Any, rng: Any, index: int) -> Any:
        try:
            for transform in transforms:
                example = transform(example, rng)
        except Exception as error:
            error.add_note(f"While transforming {self.source.name(index)}.")
            raise
        return example

    def _stand_in(self, index: int, error: Damaged) -> Any:
        """The next readable example: the same whichever rows share the batch or the process."""
        if not self.source._skip_damaged:
            raise error
        if index not in self.skipped:
            self.skipped[index] = str(error).rpartition(" Repair or remove it")[0]
            _LOG.warning("%s Skipped (%d so far).", self.skipped[index], len(self.skipped))
        size = len(self.source)
        for offset in range(1, min(size, _MAX_DAMAGED_IN_A_ROW)):
            ((_, example),) = self._decoded([(index + offset) % size])
            if not isinstance(example, Damaged):
                return example
        raise TreadleError(
            f"{self.skipped[index]} Nor can the examples after it be read. Check the data as a "
            "whole with: treadle inspect"
        )


def _reseed(rng: np.random.Generator, seed: int, epoch: int, index: int) -> None:
    """Gives each example its own stream, several times cheaper than a new generator would."""
    bits = hashlib.blake2b(b"%d %d %d" % (seed, epoch, index), digest_size=32).digest()
    rng.bit_generator.state = {
        "bit_generator": "PCG64",
        "state": {"state": int.from_bytes(bits[:16]), "inc": int.from_bytes(bits[16:]) | 1},
        "has_uint32": 0,
        "uinteger": 0,
    }
