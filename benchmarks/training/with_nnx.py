"""The loop of Flax's tutorial: `nnx.jit` over a model, an optimizer and metrics."""

import numpy as np
from flax import nnx

from benchmarks.training import nnx_models, optax_parts


def train(job):
    workload, model = job.workload, nnx_models.build(job)
    optimizer = nnx.Optimizer(model, optax_parts.optimizer(workload), wrt=nnx.Param)
    metrics = nnx.MultiMetric(loss=nnx.metrics.Average("loss"))

    @nnx.jit
    def step(model, optimizer, metrics, images, labels):
        def loss(model):
            pixels = images / 255
            return optax_parts.losses(workload, model(pixels), pixels, labels).mean()

        value, gradients = nnx.value_and_grad(loss)(model)
        metrics.update(loss=value)
        optimizer.update(model, gradients)

    rng = np.random.default_rng(0)
    while True:
        metrics.reset()
        for ids in rng.permutation(len(job.labels)).reshape(workload.steps, -1):
            step(model, optimizer, metrics, job.images[ids], job.labels[ids])
        job.epoch_ended(metrics.compute()["loss"])
