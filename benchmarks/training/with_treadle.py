"""`Trainer.fit` with its defaults. The settings "quiet" and "saving" are for `overhead.py`."""

import treadle
from benchmarks.training import nnx_models, optax_parts
from treadle import data, plugins

_FOREVER = 10**9


def train(job):
    workload = job.workload

    def loss(model, batch):
        pixels = batch["image"] / 255
        return optax_parts.losses(workload, model(pixels), pixels, batch["label"])

    trainer = treadle.Trainer(
        nnx_models.build(job),
        optax_parts.optimizer(workload),
        loss,
        plugins=[] if job.dtype == "float32" else [plugins.MixedPrecision(job.dtype)],
        run_dir=job.folder / "run" if job.setting == "saving" else None,
        progress=False,
    )
    trainer.schedule(lambda event: job.epoch_ended(event.metrics["loss"]), every_epochs=1)
    options = {
        "": {},
        "quiet": {"log_every_steps": _FOREVER},
        # Half of the clock's time is the other side's turn, so this is every 10 s of training.
        "saving": {"log_every_steps": 100, "checkpoint_every_seconds": 20},
    }
    examples = {"image": job.images, "label": job.labels}
    loader = data.Loader(examples, workload.batch_size, shuffle=True)
    trainer.fit(loader, steps=_FOREVER, **options[job.setting])
