"""A CSV of image paths and labels."""

import dataclasses
import functools
import logging
import os
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from treadle._errors import TreadleError
from treadle.data._fields import Fields
from treadle.data._files import by_split, is_stray, split_named, split_within
from treadle.data._records import Damaged, Records, Splits
from treadle.data._tree import Array
from treadle.data.formats._folder import SUFFIXES, ImageFiles
from treadle.data.formats._spreadsheet import Row, read_rows

_LOG = logging.getLogger("treadle")
_PATH_HEADER = re.compile(r"(image|img|file|photo|picture)s?_?(path|name|file|id)?|path|id")
_SPLIT_HEADERS = ("split", "set", "subset", "partition")
_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,18})([.,]0{1,2})?")


class _Listed(ImageFiles):
    """Image files that know the line which lists them."""

    def __init__(self, entries: list["_Entry"], names: dict[str, str]) -> None:
        cells = {new: [entry.cells.get(old, "") for entry in entries] for new, old in names.items()}
        stored = cells.pop("label", [])
        del cells["image"]
        labels = _labels(stored, entries) if any(stored) else None
        columns = {name: _column(values) for name, values in cells.items()}
        if labels is not None and labels.dtype.kind == "f":
            columns["label"], labels = labels, None
        super().__init__([entry.path for entry in entries], labels, columns, "CSV")
        self._lines = [entry.where for entry in entries]
        self._damage = {row: "it has no label" for row, cell in enumerate(stored) if not cell}
        if not any(stored):
            self._damage.clear()
        self._damage |= {row: entry.problem for row, entry in enumerate(entries) if entry.problem}

    def read(self, index: int) -> dict[str, object]:
        if index in self._damage:
            raise Damaged(self._damage[index])
        return super().read(index)

    def name(self, index: int) -> str:
        return f"{self._lines[index]} ({super().name(index)})"

    def known_damage(self) -> Sequence[int]:
        return sorted(self._damage)


@dataclasses.dataclass(frozen=True)
class _Entry:
    where: str
    path: str
    cells: dict[str, str]
    problem: str


def lists_images(file: str) -> bool:
    try:
        return not all(entry.problem for entry in _entries(file, Fields())[0])
    except TreadleError:
        return False


def find(root: str, files: list[str], fields: Fields) -> Splits:
    fields = dataclasses.replace(
        fields,
        image=fields.image and _normal(fields.image),
        label=fields.label and _normal(fields.label),
    )

    def open_entries(entries: list[_Entry], path_header: str) -> Records:
        headers = [header for header in entries[0].cells if header not in _SPLIT_HEADERS]
        others = [header for header in headers if header != path_header]
        label = fields.label or fields.label_among(others)
        if label is None and len(others) > 1 and (fields.keep is None or "label" in fields.keep):
            raise TreadleError(
                f"{files[0]} has no column called label or class. Rename one of {others}, or "
                "choose it with label_field."
            )
        chosen = Fields(path_header, label or next(iter(others), None), fields.keep)
        names = chosen.rename(headers, path_header.__eq__, files[0])
        return _Listed(entries, {"image": path_header, **names})

    def open_files(group: list[str]) -> Records:
        read = [_entries(file, fields) for file in group]
        return open_entries([entry for entries, _ in read for entry in entries], read[0][1])

    if len(files) > 1:
        return by_split(root, files, open_files)
    entries, path_header = _entries(files[0], fields)
    column = next((header for header in _SPLIT_HEADERS if header in entries[0].cells), None)
    if column is None:
        return by_split(root, files, lambda _: open_entries(entries, path_header))
    groups: dict[str, list[_Entry]] = {}
    for entry in entries:
        if (split := split_named(entry.cells[column])) is None:
            raise TreadleError(
                f"{entry.where} has the {column} {entry.cells[column]!r}. Expected train, valid "
                "or test: correct it, or rename the column."
            )
        groups.setdefault(split, []).append(entry)
    return {s: functools.partial(open_entries, group, path_header) for s, group in groups.items()}


def _normal(header: str) -> str:
    return re.sub(r"[\s-]+", "_", header.strip().lower())


def _entries(file: str, fields: Fields) -> tuple[list[_Entry], str]:
    """The listed images, and the header of the column with their paths."""
    rows = [row for row in read_rows(file) if not _is_comment(row)]
    header, column, rows = _table(file, rows, fields)
    headers = [_normal(cell) or f"column_{n + 1}" for n, cell in enumerate(header)]
    used = {
        name: n
        for n, name in enumerate(headers)
        # An unnamed column is a row number or empty, unless there is no header at all.
        if header[n] or (not any(header) and any(row.cell(n) for row in rows))
    }
    if twice := [name for name in used if headers.count(name) > 1]:
        raise TreadleError(f"{file} has two columns called {twice[0]!r}. Rename one.")
    paths = [row.cell(column).replace("\\", "/") for row in rows]
    folder = _image_folder(file, paths)
    entries = []
    for row, path in zip(rows, paths, strict=True):
        if [_normal(cell) for cell in row.cells] == [_normal(cell) for cell in header]:
            continue  # The header again, where two files were joined.
        found = _existing(os.path.join(folder, path))
        problem = "" if found else "there is no such file" if path else "it has no image path"
        if any(row.cells[len(headers) :]):
            problem = (
                f"it has more than {len(headers)} cells; quote a cell that holds the delimiter"
            )
        cells = {name: unicodedata.normalize("NFC", row.cell(n)) for name, n in used.items()}
        where = f"{file}, line {row.line}"
        entries.append(_Entry(where, found or os.path.join(folder, path), cells, problem))
    return entries, headers[column]


def _is_comment(row: Row) -> bool:
    return (
        row.cells[0].startswith("#")
        and not any(_is_path(cell) for cell in row.cells)
        and not any(row.cells[1:])
    )


def _is_path(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)


def _table(file: str, rows: list[Row], fields: Fields) -> tuple[list[str], int, list[Row]]:
    """The header, the column of paths and the rows of data, below any title rows."""
    wanted = re.compile(re.escape(fields.image)) if fields.image else _PATH_HEADER
    first = next((at for at, row in enumerate(rows) if any(map(_is_path, row.cells))), None)
    above = rows[: 20 if first is None else first]
    for at, row in enumerate(above):
        named = [n for n, cell in enumerate(row.cells) if wanted.fullmatch(_normal(cell))]
        if first is not None and not fields.image:
            named = [n for n in named if _is_path(rows[first].cell(n))]
        is_title = rows[at + 1 :] and sum(map(bool, row.cells)) < min(
            2, sum(map(bool, rows[at + 1].cells))
        )
        if named and rows[at + 1 :] and not is_title:
            return row.cells, named[0], rows[at + 1 :]
    if first is None or fields.image:
        column_of = f"called {fields.image!r}" if fields.image else "of image paths"
        raise TreadleError(f"{file} has no column {column_of}. Expected rows such as: a/1.jpg,cat")
    cells = rows[first].cells
    column = next(n for n, cell in enumerate(cells) if _is_path(cell))
    has_header = (
        first > 0
        and rows[first - 1].cell(column)
        and sum(map(bool, rows[first - 1].cells)) >= min(2, len(cells))
    )
    return rows[first - 1].cells if has_header else [""] * len(cells), column, rows[first:]


def _image_folder(file: str, paths: list[str]) -> str:
    """Where the paths start: the CSV's folder, else one inside it, else the working folder."""
    home = os.path.dirname(file)

    def hits(folder: str) -> int:
        return sum(bool(_existing(os.path.join(folder, path))) for path in paths[:20] if path)

    if hits(home):
        return home
    inside = [os.path.join(home, n) for n in sorted(os.listdir(home or ".")) if not is_stray(n)]
    found = [folder for folder in inside if os.path.isdir(folder) and hits(folder)]
    stem = os.path.splitext(os.path.basename(file))[0]
    if len(found) > 1:
        found = [
            f for f in found if split_within(os.path.basename(f)) == split_within(stem) != ""
        ] or found
    if len(found) > 1:
        raise TreadleError(
            f"The paths in {file} fit more than one folder ({', '.join(found)}). Put the "
            "folder's name in front of each."
        )
    return found[0] if found else "" if hits("") else home


def _existing(path: str) -> str:
    """The file that a cell means: lists often leave out the extension."""
    if os.path.isfile(path):
        return path
    forms = [unicodedata.normalize(form, path) for form in ("NFC", "NFD")]
    suffixes = () if _is_path(path) else (".jpg", ".png", ".jpeg", ".JPG", ".JPEG", ".tif", ".webp")
    return next(filter(os.path.isfile, [*forms, *(path + suffix for suffix in suffixes)]), "")


def _labels(cells: list[str], entries: list[_Entry]) -> Array:
    """Class numbers if every label is whole, targets if every one is a number, else names."""
    whole = [_WHOLE_NUMBER.fullmatch(cell or "0") for cell in cells]
    if all(whole):
        return np.array([int(match[1]) for match in whole if match])
    if (column := _column(cells)).dtype.kind == "f":
        return column
    spellings: dict[str, str] = {}
    for cell, entry in zip(cells, entries, strict=True):
        if spellings.setdefault(cell.casefold(), cell) != cell and len(cell) > 1:
            first = spellings[cell.casefold()]
            raise TreadleError(
                f"{entry.where} has the label {cell!r}, and an earlier line {first!r}. Spell "
                "them alike if they are one class, or more differently if not."
            )
    return np.array(cells)


def _column(cells: list[str]) -> Array:
    if all(re.fullmatch(r"[+-]?(0|[1-9]\d{0,17})", cell) for cell in cells):
        return np.array([int(cell) for cell in cells])
    # A decimal comma is read as one only where it cannot be a thousands separator.
    numbers = [
        re.sub(
            r"^([+-]?\d+),(\d{1,2}|\d{4,})$|^([+-]?0),(\d+)$", lambda m: m[0].replace(",", "."), c
        )
        for c in cells
    ]
    if (
        any(cells)
        and all(re.fullmatch(r"([+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?)?", n, re.I) for n in numbers)
        and not all(c.isdecimal() for c in cells)
    ):
        return np.array([float(number or "nan") for number in numbers], np.float32)
    return np.array(cells, object)
