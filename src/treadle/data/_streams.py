"""Reading any range of a file in place, even through gzip or zlib."""

import collections
import functools
import os
import threading
import zlib
from collections.abc import Callable
from typing import Any, TypeAlias

from treadle.data._records import Damaged, require_record_size

#: `read(offset, size_bytes)`, which returns fewer bytes only at the end of the file.
Read: TypeAlias = Callable[[int, int], bytes]

_BLOCK_BYTES = 2**20
_RECENT_BLOCKS = 128
_INPUT_BYTES = 2**13
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS

# One budget for all files, of which a data set may have thousands.
_recent: collections.OrderedDict[tuple[object, int], bytes] = collections.OrderedDict()
_recent_lock = threading.Lock()


def is_compressed(head: bytes) -> bool:
    is_zlib = len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0
    return is_zlib or head.startswith(b"\x1f\x8b")


def reader(file: str, compressed: bool) -> Read:
    """Returns a thread-safe `Read` that holds no file open."""
    return _Inflated(file).read if compressed else functools.partial(read_file, file)


def read_file(file: str, offset: int = 0, size_bytes: int | None = None) -> bytes:
    """Fewer system calls than `open` makes: after each, a thread must wait for the interpreter."""
    descriptor = os.open(file, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        size_bytes = os.fstat(descriptor).st_size - offset if size_bytes is None else size_bytes
        require_record_size(size_bytes)
        if offset:
            os.lseek(descriptor, offset, os.SEEK_SET)
        content = os.read(descriptor, size_bytes)
        while len(content) < size_bytes and (
            more := os.read(descriptor, size_bytes - len(content))
        ):
            content += more
        return content
    finally:
        os.close(descriptor)


class _Inflated:
    """A deflate stream has no entry points, so this saves the inflater's state at every block."""

    def __init__(self, file: str) -> None:
        self._file, self._key, self._lock = file, object(), threading.Lock()
        self._states: list[tuple[Any, int]] = [(zlib.decompressobj(_GZIP_OR_ZLIB), 0)]
        self._problem = ""

    def read(self, offset: int, size_bytes: int) -> bytes:
        require_record_size(size_bytes)
        number, start = divmod(offset, _BLOCK_BYTES)
        pieces = []
        while size_bytes > 0:
            block = self._block(number)
            pieces.append(block[start : start + size_bytes])
            size_bytes -= len(pieces[-1])
            if size_bytes and len(block) < _BLOCK_BYTES:
                if self._problem:
                    raise Damaged(self._problem)
                break
            number, start = number + 1, 0
        return b"".join(pieces)

    def _block(self, number: int) -> bytes:
        with _recent_lock:
            if (self._key, number) in _recent:
                _recent.move_to_end((self._key, number))
                return _recent[self._key, number]
        while (known := len(self._states)) <= number:
            if len(self._inflate(known - 1)) < _BLOCK_BYTES:
                return b""
        return self._inflate(number)

    def _inflate(self, number: int) -> bytes:
        inflater, position = self._states[number]
        inflater, content = inflater.copy(), bytearray()
        with open(self._file, "rb") as stream:
            while len(content) < _BLOCK_BYTES:
                stream.seek(position)
                piece = stream.read(_INPUT_BYTES)
                if inflater.eof:  # gzip files may be joined end to end, or padded with zeros.
                    if not piece.strip(b"\0"):
                        break
                    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
                try:
                    more = inflater.decompress(piece, _BLOCK_BYTES - len(content))
                except zlib.error as error:
                    self._problem = f"the compressed data is damaged ({error})"
                    break
                if not (piece or more or inflater.eof):
                    self._problem = "the compressed data is cut short"
                    break
                content += more
                left = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                position += len(piece) - len(left)
        block = bytes(content)
        with self._lock:
            if len(block) == _BLOCK_BYTES and len(self._states) == number + 1:
                self._states.append((inflater, position))
        with _recent_lock:
            _recent[self._key, number] = block
            if len(_recent) > _RECENT_BLOCKS:
                _recent.popitem(last=False)
        return block
