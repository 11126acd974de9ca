"""PNG's checksums, which Pillow skips, and a short cut for the plainest PNGs."""

import functools
import struct
import zlib
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from PIL import Image

from treadle.data._records import Damaged
from treadle.data._tree import Array

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER = struct.Struct(">16xIIBBxxBI")
_HEADER_END = _HEADER.size
_CHUNK, _CRC = struct.Struct(">I4s"), struct.Struct(">I")
_END = b"\0\0\0\0IEND\xaeB`\x82"
_FILTERS = bytes(range(5))
_CHANNELS = {0: 1, 2: 3}
# Beyond this size, the time goes to the pixels and not to the call.
_SMALL_PIXELS = 128 * 128


#: An image's shape, and its rows: inflated, but with PNG's filter still on each.
Rows: TypeAlias = tuple[tuple[int, int, int], bytes]


def check(data: bytes) -> Rows | None:
    """Checks every chunk. Returns the rows of a small, 8-bit, opaque, grey or RGB image."""
    at, compressed = _HEADER_END, []
    try:
        shape = _plain_shape(data[:_HEADER_END])
        while not data.startswith(_END, at):
            size_bytes, kind = _CHUNK.unpack_from(data, at)
            end = at + 8 + size_bytes
            if zlib.crc32(data[at + 4 : end]) != _CRC.unpack_from(data, end)[0]:
                raise Damaged(f"the PNG's chunk at byte {at} fails its checksum")
            if kind == b"IDAT":
                compressed.append(data[at + 8 : end])
            elif kind in (b"tRNS", b"eXIf"):
                shape = None
            at = end + 4
    except struct.error:
        raise Damaged("the PNG is cut short") from None
    if shape is None:
        return None
    size_bytes = shape[0] * (1 + shape[1] * shape[2])
    filtered = zlib.decompressobj().decompress(b"".join(compressed), size_bytes)
    if len(filtered) < size_bytes or filtered[:: size_bytes // shape[0]].strip(_FILTERS):
        raise Damaged("the PNG's rows are too few or malformed")
    return shape, filtered


@functools.lru_cache(256)
def _plain_shape(header: bytes) -> tuple[int, int, int] | None:
    width, height, bits, colours, interlaced, crc = _HEADER.unpack(header)
    if zlib.crc32(header[12:-4]) != crc:
        raise Damaged("the PNG's header fails its checksum")
    is_plain = bits == 8 and colours in _CHANNELS and not interlaced
    is_small = 0 < width * height <= _SMALL_PIXELS
    return (height, width, _CHANNELS[colours]) if is_plain and is_small else None


def unfilter(images: Sequence[Rows]) -> Array:
    """The pixels of images of one shape. A call to Pillow costs more than a small image does.

    So they go as one tall image, each below a row of zeros: what a PNG's first row refers to.
    """
    height, width, channels = images[0][0]
    zeros = bytes(1 + width * channels)
    stored = zlib.compress(zeros + zeros.join([rows for _, rows in images]), level=0)
    mode = "L" if channels == 1 else "RGB"
    tall = Image.frombytes(mode, (width, len(images) * (height + 1)), stored, "zip", mode)
    return np.array(tall).reshape(len(images), height + 1, width, channels)[:, 1:]
