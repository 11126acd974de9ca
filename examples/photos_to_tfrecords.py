"""Packs a folder of photos into TFRecords for flowers_tfrecords.py, without TensorFlow.

    python examples/photos_to_tfrecords.py flower_photos/ flowers/

Each record is a `tf.train.Example` with a square JPEG `image`, `class` and `one_hot_class`.
"""

import argparse
import io
import struct
from pathlib import Path

import google_crc32c
import numpy as np
from PIL import Image, ImageOps

from treadle import data

BYTES_LIST, FLOAT_LIST, INT64_LIST = 1, 2, 3


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, payload):
    """A length-delimited protobuf field."""
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def feature(name, kind, payload):
    return field(1, field(1, name) + field(2, field(kind, field(1, payload))))


def with_checksum(payload):
    crc = google_crc32c.value(payload)
    return payload + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def record(example, classes, max_side):
    image, label = Image.fromarray(example["image"]), int(example["label"])
    side, jpeg = min(*image.size, max_side), io.BytesIO()
    ImageOps.fit(image, (side, side)).save(jpeg, "JPEG", quality=95)
    message = field(
        1,
        feature(b"image", BYTES_LIST, jpeg.getvalue())
        + feature(b"class", INT64_LIST, varint(label))
        + feature(b"one_hot_class", FLOAT_LIST, np.eye(classes, dtype="<f4")[label].tobytes()),
    )
    return with_checksum(struct.pack("<Q", len(message))) + with_checksum(message)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", help="a folder with a subfolder per class")
    parser.add_argument("output", type=Path, help="a new folder")
    parser.add_argument("--files", type=int, default=16)
    parser.add_argument("--max-side", type=int, default=331)
    args = parser.parse_args(argv)

    source = data.load(args.photos, channels=3)
    args.output.mkdir(parents=True)
    order = np.random.default_rng(0).permutation(len(source))
    for number, indices in enumerate(np.array_split(order, args.files)):
        records = (record(source[index], len(source.classes), args.max_side) for index in indices)
        (args.output / f"flowers{number:02}-{len(indices)}.tfrec").write_bytes(b"".join(records))
    print(f"Wrote {len(source)} photos to {args.files} files in {args.output}")


if __name__ == "__main__":
    main()
