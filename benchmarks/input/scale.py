"""Throughput and memory with ten times the records: python -m benchmarks.input.scale MNIST OUT

It writes the digits as PNGs in each format, if OUT does not have them yet. Linux only.
"""

import argparse
import gc
import itertools
import multiprocessing
import re
import statistics
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.data import writers
from treadle import data

SIZES = (6_000, 60_000)
NAMES = ("digits.tfrec", "lmdb", "digits.tar", "digits.parquet")
BATCH_SIZE, BATCHES = 200, 25


def write(pairs: list[tuple[bytes, int]], out: Path) -> None:
    records = (writers.tf_example(image=png, label=label) for png, label in pairs)
    writers.write(out / "digits.tfrec", writers.tfrecord(records))
    writers.write_lmdb(out / "lmdb", itertools.starmap(writers.caffe2_record, pairs))
    members = {}
    for number, (png, label) in enumerate(pairs):
        members |= {f"{number}.png": png, f"{number}.cls": b"%d" % label}
    writers.write(out / "digits.tar", writers.tar(members))
    pngs, labels = zip(*pairs, strict=True)
    pq.write_table(pa.table({"image": pngs, "label": labels}), out / "digits.parquet")
    for name in NAMES:
        data.load(out / name)  # Builds the index, as a first use would.


def measure(path: Path) -> tuple[float, int]:
    """Images a second, and the process's bytes without the mapped files, which it can drop."""
    batches = data.Loader(data.load(path), BATCH_SIZE, shuffle=True).batches(epochs=None)
    rates = []
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(BATCHES):
            next(batches)
        rates.append(BATCHES * BATCH_SIZE / (time.perf_counter() - start))
    gc.collect()
    kibibytes = re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return statistics.median(rates), int(kibibytes) * 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist")
    parser.add_argument("out", type=Path)
    parser.add_argument("--write-only", action="store_true")
    args = parser.parse_args()
    if not args.out.exists():
        pairs = [(writers.encode(e["image"]), int(e["label"])) for e in data.load(args.mnist)]
        for size in SIZES:
            write(pairs[:size], args.out / str(size))
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        for name in () if args.write_only else NAMES:
            (few, less), (many, more) = (
                fresh.apply(measure, [args.out / str(size) / name]) for size in SIZES
            )
            print(
                f"{name:15} {few:7,.0f} -> {many:7,.0f} images/s ({many / few:.2f}x), "
                f"{(more - less) / (SIZES[1] - SIZES[0]):.0f} more bytes a record"
            )
