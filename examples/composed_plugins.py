"""A tracer, mixed precision and distribution give the same parameters in any order.

    JAX_NUM_CPU_DEVICES=2 python examples/composed_plugins.py fashion-mnist

Distribution is not a wrapper that has to be put in the right place: it is the layout, which by
default uses every device. In a notebook, each `fit` also shows a live loss plot.
"""

import argparse
import itertools

import optax
from flax import nnx

import treadle
from treadle import data, plugins

PARTS = {
    "trace": lambda: plugins.Trace(),
    "float16": lambda: plugins.MixedPrecision("float16"),
    "accumulate": lambda: plugins.Accumulate(2),
}


def make_model():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(784, 50, rngs=rngs), nnx.relu, nnx.Linear(50, 10, rngs=rngs))


def loss(model, batch):
    logits = model(batch["image"].reshape(-1, 784) / 255)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
    return losses, {"accuracy": logits.argmax(-1) == batch["label"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="Fashion-MNIST: its name, or a folder of its IDX files")
    parser.add_argument("--orders", type=int, default=6, help="how many of the orders to run")
    args = parser.parse_args()

    train = data.Loader(data.load(args.data, "train"), 1024, shuffle=True)
    valid = data.Loader(data.load(args.data, "test"), 2048)
    for order in itertools.islice(itertools.permutations(PARTS), args.orders):
        chosen = [PARTS[name]() for name in order]
        trainer = treadle.Trainer(make_model, optax.sgd(0.2), loss, plugins=chosen)
        result = trainer.fit(train, valid, epochs=1)
        accuracy = result.metrics["valid"]["accuracy"]
        print(
            f"{' > '.join(order)}: accuracy {accuracy:.4f}, parameters {result.params_sha256[:16]}"
        )


if __name__ == "__main__":
    main()
