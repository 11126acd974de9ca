"""Telling which format some data is in."""

import os
from typing import Any

from treadle._errors import TreadleError
from treadle.data._fields import Fields
from treadle.data._files import list_files
from treadle.data._records import Records, Splits
from treadle.data.formats import _cifar, _folder, _idx, _memory, _npz


def _paths(data: Any) -> list[Any] | None:
    listed = list(data) if isinstance(data, list | tuple) else [data]
    return listed if listed and all(isinstance(p, str | os.PathLike) for p in listed) else None


def find_splits(data: Any, fields: Fields) -> Splits:
    paths = _paths(data)
    if paths is None:
        return _memory.find(data, fields)
    files = list_files(paths)
    root = os.path.expanduser(paths[0])
    root = root if len(paths) == 1 and os.path.isdir(root) else ""
    for module, claims in (
        (_idx, _idx.NAME.search),
        (_cifar, _cifar.claims),
        (_folder, _folder.is_image_file),
        (_npz, lambda file: file.endswith(".npz")),
    ):
        if claimed := list(filter(claims, files)):
            return module.find(root, claimed, fields)
    raise TreadleError(f"{paths[0]} holds no data in a known format.")


def find_images(paths: Any) -> Records:
    files = list(filter(_folder.is_image_file, list_files(_paths(paths) or [])))
    if not files:
        raise TreadleError(f"Found no image in {paths}. Expected image files or folders of them.")
    return _folder.ImageFiles(files)
