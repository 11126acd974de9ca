import shutil

import numpy as np
import optax
import pytest

from treadle import Trainer, data


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    def loss(model, batch):
        error = batch["x"] * model["w"] - 1
        return error**2, {"<i>close</i>": abs(error) < 0.5}

    folder = tmp_path_factory.mktemp("report") / "run"
    loader = data.Loader({"x": np.ones(16, np.float32)}, 8)
    optimizer = optax.inject_hyperparams(optax.sgd)(0.1)
    settings = {"colour": "<script>"}
    trainer = Trainer({"w": np.float32(0)}, optimizer, loss, run_dir=folder, settings=settings)
    trainer.fit(loader, loader, epochs=4, log_every_steps=1)
    return folder


@pytest.fixture
def run_dir(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")
