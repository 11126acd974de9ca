"""SqueezeNet on flower photos in TFRecords, over whatever devices there are.

    python examples/photos_to_tfrecords.py flower_photos/ flowers/
    python examples/flowers_tfrecords.py flowers/ --image-size 64 --epochs 12 --cool-after 8

It needs the extras `tfrecord` and `plots`. Run it again to resume.
"""

import argparse
from pathlib import Path

import jax
import optax
from flax import nnx

import treadle
from treadle import data, plugins, report, schedules, vision

CLASSES = ("daisy", "dandelion", "roses", "sunflowers", "tulips")


def rate_plan(devices, cool_after):
    """More devices make a larger batch, which takes a higher rate."""
    if devices > 8:
        ramp = {"start": 0.06, "ramp_epochs": 5}
        return {"peak": 0.012 * devices, "hold_epochs": 8, "floor": 0.01} | ramp
    if devices > 1:
        return {"peak": 0.01 * devices, "hold_epochs": 13, "floor": 0.001}
    if cool_after is not None:
        return {"peak": 0.01, "hold_epochs": cool_after - 1, "decay": 0.5}
    return {"peak": 0.01, "floor": 0.01}


def loss(model, batch):
    logits = model(batch["image"])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
    return losses, {"accuracy": logits.argmax(-1) == batch["label"]}


def predict(model, batch):
    guesses = model(batch["image"]).argmax(-1)
    return {"images": batch["image"], "labels": batch["label"], "predictions": guesses}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds the .tfrec files")
    parser.add_argument("--image-size", type=int, default=331)
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--cool-after", type=int, help="on one device, halve the rate after this")
    parser.add_argument("--run-dir", type=Path, default=Path("runs/flowers"))
    args = parser.parse_args(argv)
    files = sorted(args.folder.glob("*.tfrec"))
    if len(files) < 2:
        parser.error(f"{args.folder} needs at least two .tfrec files, and has {len(files)}.")

    layout = treadle.Layout()
    devices, size = jax.device_count(), args.image_size

    def loader(files, **options):
        source = data.load(files, fields=["image", "label"], classes=CLASSES)
        resize = [data.Resize(size), data.CenterCrop(size)]
        return data.Loader(source, 16 * devices, transforms=resize, cache_bytes=2**31, **options)

    held_out = max(1, round(0.19 * len(files)))
    train, valid = loader(files[:-held_out], shuffle=True), loader(files[-held_out:])

    plan = {"decay": 0.95} | rate_plan(devices, args.cool_after)
    rate = schedules.ramp_hold_decay(len(train), **plan)
    trainer = treadle.Trainer(
        lambda: vision.SqueezeNet((size, size, 3), len(CLASSES), rngs=nnx.Rngs(0)),
        optax.inject_hyperparams(optax.sgd)(rate, momentum=0.9, nesterov=True),
        loss,
        plugins=[plugins.Augment(flip=True, saturation=(0, 2))],
        layout=layout,
        run_dir=args.run_dir,
        settings=plan,
    )
    print(trainer.step.summary())
    result = trainer.fit(train, valid, epochs=args.epochs, monitor="accuracy", mode="max")
    scores = result.metrics["valid"]
    print(f"Validation accuracy {scores['accuracy']:.1%}, on {scores['count']} images")

    shown = jax.tree.map(lambda rows: rows[:40], trainer.predict(valid, predict))
    figures = {
        "samples": report.plot_images(shown["images"], shown["labels"], classes=CLASSES),
        "predictions": report.plot_images(**shown, classes=CLASSES),
        "curves": report.plot_history(result.history),
    }
    if jax.process_index() == 0:
        for name, figure in figures.items():
            figure.savefig(args.run_dir / f"{name}.png")
        print("Report:", report.write_report(args.run_dir, classes=CLASSES, **shown))
    return result


if __name__ == "__main__":
    main()
