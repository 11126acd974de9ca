"""Throughput and memory with ten times the records: python -m benchmarks.input.scale MNIST OUT

It writes the digits as PNGs in each format, if OUT does not have them yet. Linux only.
"""

import argparse
import functools
import gc
import itertools
import multiprocessing
import operator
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
BATCH_SIZE, WARM_UP_BATCHES, BATCHES, ROUNDS = 200, 5, 15, 41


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


@functools.cache
def loader(path: Path) -> data.Loader:
    return data.Loader(data.load(path), BATCH_SIZE, shuffle=True)


def rate(path: Path, turn: int) -> float:
    batches = loader(path).batches(turn * (WARM_UP_BATCHES + BATCHES), epochs=None)
    for _ in range(WARM_UP_BATCHES):
        next(batches)
    start = time.perf_counter()
    for _ in range(BATCHES):
        next(batches)
    return BATCHES * BATCH_SIZE / (time.perf_counter() - start)


def memory_bytes() -> int:
    """Without the mapped files, which the process can drop."""
    gc.collect()
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def compare(name: str, out: Path) -> None:
    """Each size has a process of its own, and they take turns."""
    spawn, paths = multiprocessing.get_context("spawn"), [out / str(n) / name for n in SIZES]
    with spawn.Pool(1) as small, spawn.Pool(1) as large:
        few, many = [], []
        for turn in range(ROUNDS):
            few.append(small.apply(rate, [paths[0], turn]))
            many.append(large.apply(rate, [paths[1], turn]))
        more_bytes = large.apply(memory_bytes) - small.apply(memory_bytes)
    ratio = statistics.median(map(operator.truediv, many, few))
    print(
        f"{name:15} {statistics.median(few):7,.0f} -> {statistics.median(many):7,.0f} images/s "
        f"({ratio:.2f}x), {more_bytes / (SIZES[1] - SIZES[0]):.0f} more bytes a record"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    if not args.out.exists():
        pairs = [(writers.encode(e["image"]), int(e["label"])) for e in data.load(args.mnist)]
        for size in SIZES:
            write(pairs[:size], args.out / str(size))
    for name in NAMES:
        compare(name, args.out)
