"""Runs the command in this process, on small data that is easy to learn."""

import contextlib
import io
import json
from dataclasses import dataclass

import numpy as np
from PIL import Image

from treadle.cli import main

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}
QUICK = ("--model", "mlp", "--layout", "data=1")


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def treadle(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
    return Outcome(status, out.getvalue(), err.getvalue())


def refusal(*arguments):
    outcome = treadle(*arguments)
    assert (outcome.status, outcome.out) == (2, ""), outcome
    return outcome.err


def write_photos(folder, colours=COLOURS, count=10, seed=0):
    """Noisy patches of each class's colour, in several sizes."""
    rng = np.random.default_rng(seed)
    for name, colour in colours.items():
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = colour + rng.integers(-40, 40, (12 + index % 3, 16, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{index}.png")
    return folder


def write_arrays(path, count=40, labels=None):
    """Grey 6x4 images whose bright half gives the class."""
    labels = np.arange(count) % 2 if labels is None else np.asarray(labels)
    images = np.random.default_rng(0).integers(0, 100, (len(labels), 6, 4), dtype=np.uint8)
    images[labels == 0, :3] += 150
    images[labels != 0, 3:] += 150
    np.savez(path, image=images, label=labels)
    return path
