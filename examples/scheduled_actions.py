"""Your own loop around a Linen model, with every kind of scheduled action.

    python examples/scheduled_actions.py mnist

Kill it and run it again: it goes on from its last checkpoint. Needs the `tensorboard` extra.
"""

import argparse
import itertools
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax

import treadle
from treadle import actions, data, trackers


class MLP(nn.Module):
    @nn.compact
    def __call__(self, images):
        hidden = nn.sigmoid(nn.Dense(512)(images.reshape(len(images), -1) / 255))
        return nn.Dense(10)(hidden)


class Mistakes(treadle.Metric):
    """Merges by adding its fields, and compares by the first number that it describes."""

    wrong: jax.Array
    seen: jax.Array

    def describe(self):
        return {"rate": self.wrong / self.seen}

    def __str__(self):
        return f"{self.wrong} of {self.seen}"


def loss(model, batch):
    logits, labels = model(batch["image"]), batch["label"]
    mistakes = Mistakes(wrong=logits.argmax(-1) != labels, seen=np.ones(len(labels), int))
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels), {"mistakes": mistakes}


def greet(event):
    print(f"Hello after step {event.step}: {event.context['message']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="MNIST: its name, or a folder of its IDX files")
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--run-dir", type=Path, default="runs/scheduled-actions")
    args = parser.parse_args()

    digits, test = data.load(args.data, "train"), data.load(args.data, "test")
    train = data.Loader(digits, 64, shuffle=True)
    named = {
        name: data.Loader(data.subset(source, range(min(1000, len(source)))), 250)
        for name, source in {"valid": test, "seen": digits}.items()
    }
    model = treadle.linen(MLP(), MLP().init(jax.random.key(0), digits[0]["image"][None]))
    step = treadle.Step(model, optax.sgd(0.1), loss)
    checkpoints = treadle.Checkpoints(args.run_dir, settings=step.settings)

    log = actions.Log(trackers.TensorBoard(args.run_dir / "tensorboard"))
    evaluate = actions.Evaluate(step.evaluate, named, log=log)
    keep_best = actions.KeepBest(evaluate, checkpoints, "valid/mistakes", "min")
    cron = treadle.Cron()
    cron.schedule(greet, every_seconds=0.1)
    cron.schedule(log, at_steps=[123], every_steps=100)
    cron.schedule(evaluate, every_steps=123, at_end=True)
    cron.schedule(keep_best, every_steps=123, at_end=True)
    cron.schedule(actions.Checkpoint(checkpoints, cron), every_steps=1000, at_end=True)

    state = checkpoints.restore(step.init(), cron=cron)
    start = int(state.step)
    for batch in itertools.islice(train.batches(start, epochs=None), max(args.steps - start, 0)):
        state, metrics = step(state, batch)
        cron.run(state, metrics, message="a word from the loop")
    cron.finish(state, message="that was the last")
    print("Best:", checkpoints.best_results())


if __name__ == "__main__":
    main()
