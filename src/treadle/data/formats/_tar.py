"""The members of a tar archive, indexed once and read in place."""

import io
import os
import re
import tarfile
import zlib
from collections.abc import Iterator

import numpy as np

from treadle.data._files import head, is_stray
from treadle.data._records import Damaged, require_record_size
from treadle.data._streams import Read, reader
from treadle.data.formats._indexed import Index, index_of

NAME = re.compile(r"\.(tar|tar\.gz|tgz)$", re.IGNORECASE)


class Tar:
    """An archive's files, in order and without the stray ones. No name is ever used as a path.

    Attributes:
        problem: Why the archive could not be read to its end, or "".
    """

    def __init__(self, file: str) -> None:
        self.file = file
        self._read = reader(os.path.abspath(file), head(file, 2) == b"\x1f\x8b")
        index = index_of(file, "members", lambda: _scan(self._read))
        self._names, self._members = index["names"], index["members"]
        self.problem = str(index["problem"])
        self.crc = zlib.crc32(self._members[:, 1:].tobytes())

    def __len__(self) -> int:
        return len(self._names)

    def name(self, member: int) -> str:
        return str(self._names[member].decode(errors="replace"))

    def read(self, member: int) -> bytes:
        offset, size_bytes, crc = self._members[member].tolist()
        content = self._read(offset, size_bytes)
        if zlib.crc32(content) != crc:
            raise Damaged(f"{self.name(member)} changed after the archive was indexed")
        return content


class _Stream(io.RawIOBase):
    """What `tarfile` reads. A header that claims a huge extension meets the record limit here."""

    def __init__(self, read: Read) -> None:
        self._read, self._offset = read, 0

    def read(self, size: int = -1) -> bytes:
        if size < 0 or self._offset < 0:
            raise Damaged("a header has a negative size")
        content = self._read(self._offset, size)
        self._offset += len(content)
        return content

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset
        return offset

    def tell(self) -> int:
        return self._offset


def _files(read: Read) -> Iterator[tarfile.TarInfo]:
    end = 0
    with tarfile.TarFile(fileobj=_Stream(read)) as archive:
        for member in archive:
            if member.size < 0 or member.issparse():
                raise Damaged(f"{member.name} is sparse or has a damaged header")
            end = member.offset_data
            if member.isreg():
                end += member.size + -member.size % tarfile.BLOCKSIZE
            if not member.isdir() and not any(map(is_stray, member.name.split("/"))):
                yield member
    # tarfile takes a cut or a damaged header for the end. A true end is all zeros.
    if len(read(end, tarfile.BLOCKSIZE)) < tarfile.BLOCKSIZE:
        raise Damaged("the archive is cut short")
    while rest := read(end, 2**20):
        if rest.strip(b"\0"):
            raise Damaged("a header is damaged, or other data follows the archive")
        end += len(rest)


def _scan(read: Read) -> Index:
    found: list[tuple[str, tuple[int, int, int]]] = []
    by_name: dict[str, tuple[int, int, int]] = {}
    problem = ""
    try:
        for member in _files(read):
            if member.isreg():
                require_record_size(member.size)
                content = read(member.offset_data, member.size)
                if len(content) < member.size:
                    raise Damaged(f"the archive is cut short in {member.name}")
                by_name[member.name] = member.offset_data, member.size, zlib.crc32(content)
                found.append((member.name, by_name[member.name]))
            elif member.islnk() and member.linkname in by_name:
                # How tar stores a second name for a file that it already holds.
                found.append((member.name, by_name[member.linkname]))
    except (tarfile.TarError, ValueError, OverflowError) as error:
        problem = f"{error}, so nothing from here on can be read"
    names = [name.removeprefix("./").encode(errors="replace") for name, _ in found]
    return {
        "names": np.array(names, bytes),
        "members": np.array([place for _, place in found], np.int64).reshape(-1, 3),
        "problem": np.array(problem),
    }
