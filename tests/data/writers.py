"""Writes each format from its specification, sharing no code with the readers."""

import io
import struct
import tarfile

import numpy as np
from PIL import Image


def picture(seed, height=8, width=8, channels=3):
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)


def encode(pixels, format="PNG", **options):
    out = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(
        out, format, **options
    )
    return out.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def write_images(root, names):
    """Writes `picture(n)` under the n-th name."""
    for number, name in enumerate(names):
        write(root / name, encode(picture(number)))
    return root


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)


def field(number, value):
    if isinstance(value, bytes):
        return varint(number * 8 + 2) + varint(len(value)) + value
    return varint(number * 8) + varint(int(value))


def tf_example(**features):
    entries = b""
    for name, values in features.items():
        values = values if isinstance(values, list) else [values]
        if values and isinstance(values[0], bytes):
            feature = field(1, b"".join(field(1, value) for value in values))
        elif values and isinstance(values[0], float):
            feature = field(2, field(1, np.array(values, "<f4").tobytes()))
        else:
            feature = field(3, field(1, b"".join(varint(int(value)) for value in values)))
        entries += field(1, field(1, name.encode()) + field(2, feature))
    return field(1, entries)


def with_crc(content):
    import google_crc32c

    crc = google_crc32c.value(content)
    return content + struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)


def tfrecord(records):
    return b"".join(with_crc(struct.pack("<Q", len(r))) + with_crc(r) for r in records)


def caffe2_record(encoded, label):
    image = field(1, 1) + field(2, 4) + field(6, encoded)
    return field(1, image) + field(1, field(1, 1) + field(2, 2) + field(4, varint(int(label))))


def write_lmdb(folder, records):
    import lmdb

    folder.mkdir(parents=True, exist_ok=True)
    with lmdb.open(str(folder), map_size=2**30) as database, database.begin(write=True) as out:
        for number, record in enumerate(records):
            out.put(b"%08d" % number, record)
    return folder


def tar(members):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return out.getvalue()
