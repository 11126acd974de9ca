"""Host-side exchanges between processes. Every process must make the same calls in order."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from numpy.typing import NDArray

from treadle._trees import PyTree


def is_leader() -> bool:
    """Whether this is the one process that writes logs and reports."""
    return jax.process_index() == 0


def gather(values: Sequence[int]) -> NDArray[np.int32]:
    """Every process's `values`, a row each."""
    row = np.asarray(values, np.int32)
    return row[None] if jax.process_count() == 1 else _all_gather(row)


def barrier() -> None:
    """Returns once every process has come this far."""
    gather([0])


def agree_on_text(text: str) -> str:
    """The first text that is not empty, in process order."""
    if jax.process_count() == 1:
        return text
    encoded = text.encode()
    lengths = gather([len(encoded)])[:, 0]
    if not lengths.any():
        return ""
    rows = _all_gather(np.frombuffer(encoded.ljust(lengths.max()), np.uint8))
    first = np.flatnonzero(lengths)[0]
    return bytes(rows[first, : lengths[first]]).decode()


def to_host(tree: PyTree) -> PyTree:
    """The whole of each array as NumPy, wherever its shards are."""

    def fetch(leaf: Any) -> NDArray[Any]:
        if isinstance(leaf, jax.Array) and not (
            leaf.is_fully_addressable or leaf.is_fully_replicated
        ):
            with jax.set_mesh(None):
                leaf = multihost_utils.process_allgather(leaf, tiled=True)
        # A copy, since a view of a CPU buffer would stop that buffer from being donated.
        return np.array(leaf)

    return jax.tree.map(fetch, tree)


def _all_gather(row: NDArray[Any]) -> NDArray[Any]:
    # process_allgather brings a mesh of its own, which an ambient one would contradict.
    with jax.set_mesh(None):
        return np.asarray(multihost_utils.process_allgather(row))
