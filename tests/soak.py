"""Kills `treadle train` at random moments, and checks that every run ends as an unbroken one.

    python -m tests.soak --kills 50

The model has BatchNorm, dropout and augmentation. Half of the kills wait for a save in progress.
"""

import argparse
import collections
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

FLAGS = ["--epochs", "4", "--batch-size", "16", "--checkpoint-every-steps", "7", "--json"]


def write_images(path):
    rng = np.random.default_rng(0)
    labels = np.arange(333) % 3
    images = rng.integers(0, 200, (333, 16, 16, 3)) + 30 * np.eye(3, dtype=int)[labels, None, None]
    np.savez(path, image=images.astype(np.uint8), label=labels)


def saving(run_dir):
    return any(run_dir.glob("checkpoints/.*.draft")) or (run_dir / ".best.draft").exists()


def attempt(images, run_dir, delay=None, mid_save=False):
    """Runs the command, and kills it `delay` seconds into training if it lasts that long."""
    command = [sys.executable, "-m", "treadle", "train", images, "--run-dir", run_dir, *FLAGS]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        said = ""
        while (line := process.stderr.readline()) and not line.startswith("Training on"):
            said += line
        started = time.monotonic()
        while delay is not None and process.poll() is None:
            if time.monotonic() - started > delay and (not mid_save or saving(run_dir)):
                process.kill()
            time.sleep(0.001)
        out, err = process.communicate()
    assert process.returncode in (0, -9), said + err
    assert "damaged" not in said + err, said + err
    return json.loads(out) if process.returncode == 0 else None, time.monotonic() - started


def ending(run_dir, printed):
    files = {name: (run_dir / name).read_text() for name in ("metrics.jsonl", "best/results.json")}
    return files | {name: printed[name] for name in ("steps", "params_sha256", "valid")}


def soak(folder, kills, seed=0):
    rng, images, counts = random.Random(seed), folder / "images.npz", collections.Counter()
    write_images(images)
    printed, seconds = attempt(images, folder / "unbroken")
    expected = ending(folder / "unbroken", printed)
    while counts["kills"] < kills:
        run_dir, printed = folder / f"run-{counts['runs']}", None
        while printed is None:
            delay = rng.uniform(0, 0.6 * seconds) if counts["kills"] < kills else None
            printed, took = attempt(images, run_dir, delay, mid_save=counts["kills"] % 2 == 0)
            counts["kills"] += printed is None
            counts["kills during a save"] += printed is None and saving(run_dir)
            if printed and printed["resumed_from"] is None:
                seconds = took  # The first run also had to compile.
        assert ending(run_dir, printed) == expected, f"{run_dir} ended differently"
        counts["runs"] += 1
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(
            "Every run ended as the unbroken one:", dict(soak(Path(scratch), args.kills, args.seed))
        )
