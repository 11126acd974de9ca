"""Runs Treadle's input pipeline and each peer's in turn, and prints medians and ratios.

python -m benchmarks.input.run DATA tfdata=PYTHON dali=PYTHON pytorch=PYTHON grain=PYTHON
"""

import argparse
import contextlib
import json
import operator
import statistics
import subprocess
import sys

from benchmarks.input.workloads import CORES, WORKLOADS


class Worker:
    def __init__(self, process: subprocess.Popen) -> None:
        self.process = process
        self.version, self.settings = json.loads(process.stdout.readline())

    def seconds(self, workload: str, setting) -> list[float]:
        print(json.dumps([workload, setting]), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


def compare(workers: dict[str, Worker], name: str, rounds: int) -> None:
    workers = {library: worker for library, worker in workers.items() if name in worker.settings}
    best = {}
    for library, worker in workers.items():
        settings = worker.settings[name]
        trials = [sum(worker.seconds(name, s)) for s in settings] if len(settings) > 1 else [0]
        best[library] = settings[trials.index(min(trials))]
    runs = {library: [] for library in workers}
    for _ in range(rounds):
        for library, worker in workers.items():
            runs[library].append(worker.seconds(name, best[library]))

    batch_size, _, _, stretches = WORKLOADS[name]
    parts = {name: slice(None)}
    if len(stretches) > 1:
        parts |= {f"{name}, first epoch": slice(1), f"{name}, later epochs": slice(1, None)}
    for title, part in parts.items():
        images = batch_size * sum(stretches[part])
        rates = {lib: [images / sum(run[part]) for run in times] for lib, times in runs.items()}
        print(f"\n{title}: images/s, median (least to most)")
        for library, rate in rates.items():
            # Round by round, since a shared machine's speed drifts.
            ratio = statistics.median(map(operator.truediv, rates["treadle"], rate))
            print(
                f"  {library:18} {statistics.median(rate):11,.0f} ({min(rate):,.0f} to "
                f"{max(rate):,.0f})  Treadle is {ratio:.2f}x  {best[library]}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the folder that prepare.py wrote")
    parser.add_argument("peers", nargs="*", metavar="PEER=PYTHON")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    pythons = {"treadle": sys.executable, **dict(peer.split("=", 1) for peer in args.peers)}
    with contextlib.ExitStack() as stack:
        processes = {
            library: stack.enter_context(
                subprocess.Popen(
                    [python, "-m", "benchmarks.input.worker", library, args.data],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for library, python in pythons.items()
        }
        workers = {library: Worker(process) for library, process in processes.items()}
        print(f"{CORES} cores;", ", ".join(f"{n} {w.version}" for n, w in workers.items()))
        for name in args.workloads:
            compare(workers, name, args.rounds)


if __name__ == "__main__":
    main()
