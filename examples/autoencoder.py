"""A convolutional autoencoder on CIFAR-10, from a Hugging Face data set, on a device mesh.

    python examples/autoencoder.py                   # downloads the data from the Hub
    python examples/autoencoder.py --data cifar10/   # or reads a local copy

It needs the packages `datasets` and `matplotlib`. Run it again to resume.
"""

import argparse
from pathlib import Path

import datasets
import jax
import numpy as np
import optax
from flax import nnx
from PIL import Image

import treadle
from treadle import data, report, vision


def hugging_face_split(source, split):
    if not Path(source).exists():
        return datasets.load_dataset(source, split=split)
    images = [Image.fromarray(example["image"]) for example in data.load(source, split)]
    return datasets.Dataset.from_dict({"img": images})


def collate(examples):
    return {"pixels": np.stack([example["image"] for example in examples])}


def loss(model, batch):
    pixels = batch["pixels"] / 255
    return ((model(pixels) - pixels) ** 2).mean(axis=(1, 2, 3))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default="uoft-cs/cifar10", help="a Hub name or a local path")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--run-dir", type=Path, default=Path("runs/autoencoder"))
    args = parser.parse_args(argv)

    def loader(split, **options):
        source = data.load(hugging_face_split(args.data, split))
        return data.Loader(source, args.batch_size, collate=collate, cache_bytes=2**29, **options)

    train, test = loader("train", shuffle=True), loader("test")
    originals = next(iter(test))["pixels"][:12]

    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    trainer = treadle.Trainer(
        lambda: vision.Autoencoder(originals.shape[1:], rngs=nnx.Rngs(0)),
        optax.adamw(1e-3),
        loss,
        layout=treadle.Layout(mesh=mesh),
        run_dir=args.run_dir,
    )
    result = trainer.fit(train, epochs=args.epochs)

    scores = trainer.evaluate(test)
    psnr = -10 * np.log10(scores["loss"])
    print(f"Test MSE {scores['loss']:.6f}, PSNR {psnr:.2f} dB, on {scores['count']} images")

    rebuilt = np.asarray(result.model(originals / 255))
    report.plot_images(originals).savefig(args.run_dir / "samples.png")
    report.plot_history(result.history).savefig(args.run_dir / "loss.png")
    report.plot_reconstructions(originals, rebuilt).savefig(args.run_dir / "reconstructions.png")
    print("Report:", report.write_report(args.run_dir, images=originals, reconstructions=rebuilt))
    return result, scores


if __name__ == "__main__":
    main()
