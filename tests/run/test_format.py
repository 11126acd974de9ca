"""`format-1/` is what `fit(run_dir, steps=4)` below wrote in that format. Never write it again."""

import shutil
from pathlib import Path

import numpy as np
import optax
import pytest

import treadle
from tests import toys
from treadle import data, plugins

STORED = Path(__file__).parent / "format-1"


def fit(run_dir, steps):
    parts = [plugins.EMA(0.5), plugins.Freeze("b")]
    trainer = toys.make_trainer(
        {"w": 0.0, "b": 7.0},
        optax.sgd(1.0, momentum=0.5),
        toys.linear_loss,
        plugins=parts,
        run_dir=run_dir,
        settings={"rate": 1.0},
    )
    train = data.Loader(toys.values(1, 2, 4, 8, 16), 2, shuffle=True)
    return trainer.fit(train, data.Loader(toys.values(-1), 1), steps=steps, patience=5)


def test_its_weights_load():
    latest, best = treadle.load(STORED), treadle.load(STORED, best=True)
    assert (latest.step, best.step) == (4, 3)
    assert (latest.params, best.params) == ({"b": 7, "w": -28.6875}, {"b": 7, "w": -19.25})


def test_it_resumes_to_where_an_unbroken_run_ends(tmp_path):
    resumed = fit(shutil.copytree(STORED, tmp_path / "stored"), steps=9)
    unbroken = fit(tmp_path / "unbroken", steps=9)
    assert resumed.resumed_from == 4
    np.testing.assert_allclose(resumed.model["w"], unbroken.model["w"], rtol=1e-6)
    assert resumed.history[:2] == unbroken.history[:2]
    assert resumed.history[-1] == pytest.approx(unbroken.history[-1])
