"""What logging and checkpoints cost on the MLP, and whether memory stays flat.

python -m benchmarks.training.overhead FASHION_MNIST_DIR
"""

import argparse
import contextlib
import math
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.training.run import prepare
from benchmarks.training.worker import Worker
from benchmarks.training.workloads import WORKLOADS

NAME = "mlp-512"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fashion_mnist")
    parser.add_argument("--steps", type=int, default=100_000)
    args = parser.parse_args()
    steps = WORKLOADS[NAME].steps
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        prepare(NAME, args.fashion_mnist, folder)
        workers = [
            Worker(peer, sys.executable, NAME, folder, Path(folder, "cache"))
            for peer in ("treadle:quiet", "treadle:saving")
        ]
        for worker in workers:
            stack.callback(worker.close)
        for worker in workers:
            worker.reply()
        rounds = [[w.round() for w in workers] for _ in range(max(2, -(-args.steps // steps)))]

    # Totals, since a median would leave out the rounds that hold a checkpoint.
    quiet = sum(quiet["seconds"] for quiet, _ in rounds)
    extra = [saving["seconds"] - quiet["seconds"] for quiet, saving in rounds]
    cost, error = sum(extra) / quiet, statistics.stdev(extra) * math.sqrt(len(extra)) / quiet
    print(f"Logging and checkpoints cost {cost:.1%} (standard error {error:.1%})")
    for done in sorted({math.ceil(len(rounds) * fifth / 5) for fifth in range(1, 6)}):
        print(f"Peak memory after {done * steps:,} steps: {rounds[done - 1][1]['peak_mb']:.0f} MB")


if __name__ == "__main__":
    main()
