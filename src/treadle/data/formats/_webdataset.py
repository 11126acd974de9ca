"""WebDataset shards: tar members that share a name up to its first dot form one example."""

import contextlib
import functools
import io
import json
import posixpath
import re
from typing import Any

import numpy as np

from treadle.data._fields import Fields
from treadle.data._records import Damaged
from treadle.data.formats._folder import SUFFIXES
from treadle.data.formats._indexed import Index, IndexedRecords, Scan, index_of
from treadle.data.formats._npz import read_npy
from treadle.data.formats._tar import Tar

_NUMBER_OR_NAME = ("cls", "cls2", "class", "label", "index", "inx", "id")
_TEXT = ("txt", "text", "transcript")


def key_and_field(name: str) -> tuple[str, str]:
    folder, file = posixpath.split(name)
    stem, _, field = file.partition(".")
    # One data set may mix JPEG and PNG, and both are its image.
    field = "image" if f".{field.lower()}" in SUFFIXES else field.lower()
    return posixpath.join(folder, stem), field


class WebDataset(IndexedRecords):
    format = "WebDataset"

    def __init__(self, archives: list[Tar], fields: Fields) -> None:
        self._archives = archives
        indexes = [
            index_of(tar.file, ("examples", fields.label), functools.partial(_scan, tar, fields))
            for tar in archives
        ]
        self._members = [(index["members"], index["starts"]) for index in indexes]
        stored = dict.fromkeys(name for index in indexes for name in index["fields"].tolist())
        self._names = {}
        if stored:
            self._names = fields.rename(stored, _is_image_field, archives[0].file)
        super().__init__([tar.file for tar in archives], indexes, labelled="label" in self._names)
        self.has_images = "image" in self._names
        self.only_images = self.holds_only_images(self._names)

    def read_in(self, file: int, position: int) -> dict[str, Any]:
        tar, members = self._archives[file], self._example(file, position)
        if self.has_images and self._names["image"] not in members:
            raise Damaged("it has no image")
        return {
            new: _value(old, tar.read(members[old]))
            for new, old in self._names.items()
            if old in members
        }

    def name(self, index: int) -> str:
        file, position = self.locate(index)
        members = self._example(file, position).values()
        names = [self._archives[file].name(member) for member in members]
        return super().name(index) + (f" ({', '.join(names)})" if names else "")

    def _example(self, file: int, position: int) -> dict[str, int]:
        members, starts = self._members[file]
        chosen = members[starts[position] : starts[position + 1]].tolist()
        return {key_and_field(self._archives[file].name(member))[1]: member for member in chosen}


def _is_image_field(field: str) -> bool:
    return field == "image" or field.endswith(SUFFIXES)


def _value(field: str, content: bytes) -> Any:
    """Decodes by extension. Any other member, a pickle included, stays bytes."""
    kind = field.rpartition(".")[2]
    try:
        if kind in _NUMBER_OR_NAME:
            return _number_or_name(content.decode("utf-8-sig"))
        if kind in _TEXT:
            return content.decode("utf-8-sig")
        if kind == "json":
            return json.loads(content)
        if kind == "npy":
            return read_npy(io.BytesIO(content), len(content))
    except (ValueError, RecursionError) as error:
        raise Damaged(f"its .{field} does not decode ({error})") from None
    return content


def _number_or_name(text: str) -> int | str:
    return int(text) if re.fullmatch(r"\s*-?\d{1,18}\s*", text) else text.strip()


def _label(tar: Tar, members: dict[str, int], fields: Fields) -> tuple[str, object] | None:
    """The label's name and value, from a member of its own or else from the JSON."""
    if (field := fields.label_among(members)) is not None:
        return field, _value(field, tar.read(members[field]))
    with contextlib.suppress(KeyError):
        meta = _value("json", tar.read(members["json"]))
        if isinstance(meta, dict) and (field := fields.label_among(meta)) is not None:
            return field, meta[field]
    return None


def _scan(tar: Tar, fields: Fields) -> Index:
    grouped: dict[str, dict[str, int]] = {}
    examples = []
    for member in range(len(tar)):
        key, field = key_and_field(tar.name(member))
        # A key that comes round again, with a field that it has had, starts a new example.
        if key not in grouped or field in grouped[key]:
            grouped[key] = {}
            examples.append(grouped[key])
        grouped[key][field] = member
    stray = re.compile(r"(.*/)?(licen[sc]e|readme|notice|copying)[^/]*", re.IGNORECASE)
    examples = [
        e for e in examples if "image" in e or not stray.fullmatch(tar.name(min(e.values())))
    ]

    scan, stored = Scan(), dict[str, object]()
    for members in examples:
        stored.update(members)
        try:
            name, label = _label(tar, members, fields) or ("", None)
        except Damaged as error:
            scan.add_damaged(error)
            continue
        stored.update({name: None} if name else {})
        if isinstance(label, str):
            label = _number_or_name(label)
        usable = isinstance(label, str) or (isinstance(label, int) and abs(label) < 2**63)
        scan.add(b"", label if usable and label != "" else None)  # type: ignore[arg-type]
    if tar.problem:
        examples.append({})
        scan.add_damaged(tar.problem)
    return {
        **scan.index(),
        "crc": np.array(tar.crc),
        "members": np.array([member for e in examples for member in e.values()], np.int64),
        "starts": np.cumsum([0, *map(len, examples)]),
        "fields": np.array(list(stored), str),
    }
