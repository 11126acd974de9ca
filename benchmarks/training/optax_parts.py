"""The optimizers and losses that the JAX loops share."""

import jax.numpy as jnp
import optax

from benchmarks.training.workloads import WEIGHT_DECAY


def optimizer(workload):
    if workload.optimizer == "adamw":
        return optax.adamw(workload.rate, weight_decay=WEIGHT_DECAY)
    if workload.optimizer == "nesterov":
        return optax.sgd(workload.rate, momentum=0.9, nesterov=True)
    return optax.sgd(workload.rate)


def losses(workload, outputs, pixels, labels):
    if workload.reconstructs:
        return jnp.square(outputs - pixels).mean((1, 2, 3))
    return optax.softmax_cross_entropy_with_integer_labels(outputs, labels)
