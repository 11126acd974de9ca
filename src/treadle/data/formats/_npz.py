"""NumPy's .npz archives."""

import math
import zipfile
import zlib

import numpy as np

from treadle._errors import TreadleError
from treadle.data._fields import Fields
from treadle.data._files import by_split
from treadle.data._records import Records, Splits
from treadle.data._tree import Array
from treadle.data.formats._memory import find_columns, from_columns

_BROKEN = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OSError)


def find(root: str, files: list[str], fields: Fields) -> Splits:
    if len(files) == 1:
        (file,) = files
        return find_columns(_keys(file), lambda key: _read(file, key), fields, "npz", file)

    def join(group: list[str]) -> Records:
        parts = [{key: _read(file, key) for key in _keys(file)} for file in group]
        layouts = [{key: array.shape[1:] for key, array in part.items()} for part in parts]
        for file, layout in zip(group, layouts, strict=True):
            if layout != layouts[0]:
                raise TreadleError(
                    f"{file} has rows of {layout}, but {group[0]} of {layouts[0]}. Load them apart."
                )
        columns = {key: np.concatenate([np.atleast_1d(p[key]) for p in parts]) for key in parts[0]}
        return from_columns(columns, fields, "npz", ", ".join(group))

    return by_split(root, files, join)


def _keys(file: str) -> list[str]:
    try:
        with zipfile.ZipFile(file) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]
    except _BROKEN as error:
        raise TreadleError(f"{file} is not a whole .npz file ({error}). Save it again.") from None


def _read(file: str, key: str) -> Array:
    npy = np.lib.format
    try:
        with zipfile.ZipFile(file) as archive, archive.open(f"{key}.npy") as member:
            old = npy.read_magic(member) == (1, 0)
            shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(
                member
            )
            if dtype.hasobject:
                raise ValueError("it holds pickled objects, which are never loaded")
            if math.prod(shape) * dtype.itemsize > archive.getinfo(f"{key}.npy").file_size:
                raise ValueError(f"it claims the shape {shape}, which is more than it holds")
            member.seek(0)
            return npy.read_array(member, allow_pickle=False)
    except (*_BROKEN, KeyError) as error:
        raise TreadleError(
            f"Cannot read {key!r} in {file}: {error}. Save it again as an array of numbers or text."
        ) from None
