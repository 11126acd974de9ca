"""Writing files and folders so that a kill, at any instant, leaves the old or the new."""

import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

PathLike: TypeAlias = str | os.PathLike[str]


def write_atomically(path: PathLike, content: bytes) -> None:
    """Replaces the file in one step, once `content` is on the disk."""
    path = Path(path)
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        draft.write_bytes(content)
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)


def sync(path: Path) -> None:
    """Waits until a file's bytes, or a folder's names, are on the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def draft_of(folder: Path) -> Path:
    """Where `folder` is written before it counts, and where it goes to be deleted."""
    return folder.with_name(f".{folder.name}.draft")


def commit(folder: Path) -> None:
    """Syncs the draft of `folder` and moves it into place. `current` covers the gap in between."""
    draft = draft_of(folder)
    for path in (*draft.rglob("*"), draft):
        sync(path)
    if folder.exists():
        folder.rename(_replaced(folder))
    draft.rename(folder)
    sync(folder.parent)
    recover(folder)


def current(folder: Path) -> Path | None:
    """Where the last committed version of `folder` is, if there is one."""
    return next((path for path in (folder, _replaced(folder)) if path.is_dir()), None)


def recover(folder: Path) -> None:
    """Clears what an interrupted or finished `commit` left beside `folder`."""
    if _replaced(folder).exists() and not folder.exists():
        _replaced(folder).rename(folder)
    for leftover in (draft_of(folder), _replaced(folder)):
        if leftover.exists():
            shutil.rmtree(leftover)


def remove(folder: Path) -> None:
    """Deletes `folder`, without it ever being there in part."""
    shutil.rmtree(folder.rename(draft_of(folder)))


def read_rows(path: Path) -> Iterator[tuple[dict[str, Any], bytes]]:
    """The rows of a JSON Lines file, each with its line. A line that a kill cut is left out."""
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            yield row, line + b"\n"


def strict_json(value: Any) -> Any:
    """`value` as standard JSON, in which a number that is not finite is null."""
    if isinstance(value, Mapping):
        return {str(key): strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    if hasattr(value, "__array__"):
        return strict_json(np.asarray(value).tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)


def _replaced(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.replaced")
