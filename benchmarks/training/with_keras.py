"""Keras 3 on JAX. The setting is `steps_per_execution`."""

import keras
from keras import layers as kl

from benchmarks.training.workloads import WEIGHT_DECAY, Branches, Conv, Dense, Dropout, Norm, Pool

# Measured on a CPU, where convolutions are fastest one step at a time.
_BEST_SETTINGS = {"mlp-512": 116, "mlp-50": 29}


def apply(layers, x):
    for layer in layers:
        match layer:
            case Conv(_, outputs, size, stride, bias, transposed):
                # Keras keeps a transposed kernel's channels the other way round.
                init = keras.initializers.VarianceScaling(
                    mode="fan_out" if transposed else "fan_in"
                )
                kind = kl.Conv2DTranspose if transposed else kl.Conv2D
                x = kind(outputs, size, stride, "same", use_bias=bias, kernel_initializer=init)(x)
            case Dense(_, outputs):
                x = kl.Dense(outputs, kernel_initializer="lecun_normal")(x)
            case Norm(_, scale):
                x = kl.BatchNormalization(momentum=0.9, epsilon=1e-5, scale=scale)(x)
            case Pool(size):
                x = kl.MaxPooling2D(size, 2, "same" if size % 2 else "valid")(x)
            case Dropout(rate):
                x = kl.Dropout(rate)(x)
            case Branches(join, left, right):
                x = getattr(kl, join)([apply(left, x), apply(right, x)])
            case "flatten":
                x = kl.Flatten()(x)
            case "mean":
                x = kl.GlobalAveragePooling2D()(x)
            case activation:
                x = kl.Activation(activation)(x)
    return x


def optimizer(workload):
    if workload.optimizer == "adamw":
        return keras.optimizers.AdamW(workload.rate, weight_decay=WEIGHT_DECAY, epsilon=1e-8)
    nesterov = workload.optimizer == "nesterov"
    return keras.optimizers.SGD(workload.rate, momentum=0.9 * nesterov, nesterov=nesterov)


def pixel_error(images, outputs):
    return keras.ops.mean(keras.ops.square(outputs - images / 255), (1, 2, 3))


class Report(keras.callbacks.Callback):
    def __init__(self, job):
        super().__init__()
        self.job = job

    def on_epoch_end(self, epoch, logs):
        self.job.epoch_ended(logs["loss"])


def train(job):
    workload = job.workload
    keras.utils.set_random_seed(0)
    images = keras.Input(job.images.shape[1:], dtype="uint8")
    model = keras.Model(images, apply(workload.layers, kl.Rescaling(1 / 255)(images)))
    job.parameters = sum(weight.value.size for weight in model.trainable_weights)
    cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(
        optimizer(workload),
        pixel_error if workload.reconstructs else cross_entropy,
        steps_per_execution=min(
            int(job.setting or _BEST_SETTINGS.get(job.name, 1)), workload.steps
        ),
    )
    targets = job.images if workload.reconstructs else job.labels
    model.fit(job.images, targets, workload.batch_size, 10**9, verbose=0, callbacks=[Report(job)])
