"""A small transformer with FSDP, tensor parallelism and token-weighted accumulation together.

    JAX_NUM_CPU_DEVICES=8 python examples/language_model.py --layout data=2,fsdp=2,tensor=2

It learns the bytes of lines of text, by default those of Python's own `argparse.py`. Lines differ
in length, so `Weighted` makes every byte count the same, however they fall into micro-batches.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import treadle
from treadle import data, plugins, schedules

LENGTH, WIDTH, HEADS, LAYERS = 64, 64, 4, 2


def linear(inputs, outputs, spec, rngs):
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), spec)
    return nnx.Linear(inputs, outputs, use_bias=False, kernel_init=init, rngs=rngs)


class Block(nnx.Module):
    """Heads and hidden units are split over the tensor axis; FSDP takes the other axis."""

    def __init__(self, rngs):
        self.attention_norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.qkv = linear(WIDTH, 3 * WIDTH, (None, "tensor"), rngs)
        self.mix = linear(WIDTH, WIDTH, ("tensor", None), rngs)
        self.mlp_norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.up = linear(WIDTH, 4 * WIDTH, (None, "tensor"), rngs)
        self.down = linear(4 * WIDTH, WIDTH, ("tensor", None), rngs)

    def __call__(self, x):
        heads = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], HEADS, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, -1), is_causal=True)
        x = x + self.mix(attended.reshape(x.shape))
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class Transformer(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.tokens = nnx.Embed(256, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(rngs) for _ in range(LAYERS)))
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)

    def __call__(self, tokens):
        x = self.tokens(tokens) + self.positions(jnp.arange(LENGTH))
        return self.tokens.attend(self.norm(self.blocks(x)))


def loss(model, batch):
    logits, targets = model(batch["bytes"][:, :-1]), batch["bytes"][:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    right = logits.argmax(-1) == targets
    return treadle.Weighted(losses, targets > 0), {"accuracy": treadle.Weighted(right, targets > 0)}


def read_lines(path):
    """Each line that is not blank, between a leading zero and zeros for padding."""
    lines = [line.strip()[:LENGTH] for line in path.read_bytes().splitlines() if line.strip()]
    rows = [list((b"\0" + line).ljust(LENGTH + 1, b"\0")) for line in lines]
    return data.load({"bytes": np.array(rows, np.int32)})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=argparse.__file__)
    parser.add_argument("--layout", type=treadle.Layout.parse, help="by default, data parallel")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()

    lines, held_out = data.split(read_lines(args.text), 0.1)
    train = data.Loader(lines, 32, shuffle=True)
    rate = schedules.warmup_cosine(len(train), peak=1e-2, epochs=args.epochs, warmup_epochs=0.2)
    trainer = treadle.Trainer(
        Transformer,
        optax.inject_hyperparams(optax.adamw)(rate),
        loss,
        plugins=[plugins.Accumulate(2), plugins.ClipByNorm(1.0)],
        layout=args.layout,
    )
    print(trainer.step.summary())
    result = trainer.fit(train, data.Loader(held_out, 64), epochs=args.epochs)
    print(f"Validation loss per byte: {result.metrics['valid']['loss']:.4f}")


if __name__ == "__main__":
    main()
