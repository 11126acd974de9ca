"""Writes the benchmark's data: python -m benchmarks.input.prepare PHOTOS MNIST OUT

PHOTOS is a folder of class folders of JPEGs, and MNIST a folder of its IDX files.
"""

import argparse
import itertools
import shutil
from pathlib import Path

import numpy as np

from tests.data import writers
from treadle import data

PHOTOS = 2000
RECORDS_PER_FILE = 250


def write_photos(photos: data.Source, out: Path) -> None:
    for number in range(PHOTOS):
        file = Path(photos.name(number % len(photos)))
        (out / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, out / file.parent.name / f"{number}.jpg")


def write_tfrecords(photos: data.Source, out: Path) -> None:
    records = [
        writers.tf_example(
            image=writers.encode(
                data.CenterCrop(331)(data.Resize(331)(example))["image"], "JPEG", quality=95
            ),
            one_hot_class=np.eye(len(photos.classes))[example["label"]].tolist(),
            **{"class": example["label"]},
        )
        for example in photos
    ]
    endless = itertools.cycle(records)
    for number in range(PHOTOS // RECORDS_PER_FILE):
        shard = list(itertools.islice(endless, RECORDS_PER_FILE))
        writers.write(out / "tfrecord" / f"{number:02}.tfrec", writers.tfrecord(shard))
        sizes = [len(record) + 16 for record in shard]
        spans = zip(itertools.accumulate([0, *sizes]), sizes, strict=False)
        lines = "".join(f"{offset} {size}\n" for offset, size in spans)
        writers.write(out / "dali-index" / f"{number:02}.idx", lines.encode())


def write_digits(digits: data.Source, out: Path) -> None:
    np.savez(out / "arrays.npz", **data.Loader(digits, 1).arrays)
    records = (writers.caffe2_record(writers.encode(e["image"]), e["label"]) for e in digits)
    writers.write_lmdb(out / "lmdb", records)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("photos", "mnist"):
        parser.add_argument(name)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    write_photos(data.load(args.photos), args.out / "jpeg")
    write_tfrecords(data.load(args.photos), args.out)
    write_digits(data.load(args.mnist), args.out)
