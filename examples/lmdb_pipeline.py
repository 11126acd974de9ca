"""One declared input pipeline for training and validation: MNIST in a Caffe2 LMDB.

    python examples/lmdb_pipeline.py mnist-lmdb --write-from mnist

The folder holds the databases train/ and test/; `--write-from` first makes them from other data.
The loader's threads never call JAX, so the first step compiles with no warm-up.
"""

import argparse
import io
import itertools
from pathlib import Path

import jax
import lmdb
import optax
from PIL import Image

import treadle
from treadle import data


def pipeline(folder, split):
    """Reads, shuffles and decodes to grey. Batches arrive on the devices under our own names."""
    return data.Loader(
        data.load(folder, split, channels=1),
        batch_size=200,
        shuffle=split == "train",
        transforms=[data.Map(lambda e: {"pixels": e["image"].reshape(-1), "digit": e["label"]})],
        cache_bytes=2**28,
    )


def make_params(key, sizes=(784, 512, 256, 10)):
    layers = zip(jax.random.split(key, len(sizes) - 1), itertools.pairwise(sizes), strict=True)
    initialise = jax.nn.initializers.he_normal()
    return [(initialise(key, shape), jax.numpy.zeros(shape[1])) for key, shape in layers]


def loss(params, batch):
    # Pixels cross to the device as bytes. Scaling and one-hot are part of the compiled step.
    x = batch["pixels"] / 255
    for weights, bias in params[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    weights, bias = params[-1]
    logits = x @ weights + bias
    losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(batch["digit"], 10))
    return losses, {"accuracy": logits.argmax(-1) == batch["digit"]}


def write_database(source, folder):
    """Each record is a Caffe2 TensorProtos message: a STRING tensor of a PNG, then an INT32."""

    def varint(n):
        return bytes([n]) if n < 128 else bytes([n % 128 + 128]) + varint(n // 128)

    def nested(field, content):
        return varint(field * 8 + 2) + varint(len(content)) + content

    folder.mkdir(parents=True)
    with lmdb.open(str(folder), map_size=2**30) as database, database.begin(write=True) as out:
        for index, example in enumerate(source):
            Image.fromarray(example["image"][..., 0]).save(png := io.BytesIO(), "PNG")
            image = b"\x08\x01\x10\x04" + nested(6, png.getvalue())
            label = b"\x08\x01\x10\x02" + nested(4, varint(int(example["label"])))
            out.put(b"%08d" % index, nested(1, image) + nested(1, label))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder of the two databases")
    parser.add_argument("--write-from", metavar="DATA", help="MNIST: its name, or its IDX files")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    if args.write_from and not args.folder.exists():
        for split in ("train", "test"):
            write_database(data.load(args.write_from, split), args.folder / split)

    trainer = treadle.Trainer(make_params(jax.random.key(0)), optax.adam(1e-3), loss)
    train, test = pipeline(args.folder, "train"), pipeline(args.folder, "test")
    scores = trainer.fit(train, test, epochs=args.epochs).metrics["valid"]
    print(f"Test accuracy {scores['accuracy']:.2%} on {scores['count']:,} images")


if __name__ == "__main__":
    main()
