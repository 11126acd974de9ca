"""Two networks and two optimizers in one step: a GAN that learns to draw a ring.

    python examples/gan.py

Each network's loss stops the gradient into the other, so that their sum trains both at once, and
`optax.partition` gives each its own optimizer. A step is still one batch.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import treadle
from treadle import data

NOISE, RADIUS = 8, 2.0


def mlp(inputs, outputs, rngs):
    layers = [nnx.Linear(a, b, rngs=rngs) for a, b in ((inputs, 64), (64, 64), (64, outputs))]
    return nnx.Sequential(layers[0], nnx.leaky_relu, layers[1], nnx.leaky_relu, layers[2])


def make_model():
    rngs = nnx.Rngs(0)
    return {"generator": mlp(NOISE, 2, rngs), "critic": mlp(2, 1, rngs)}


def loss(model, real, *, key):
    fake = model["generator"](jax.random.normal(key, (len(real["point"]), NOISE)))
    critic, fixed_critic = model["critic"], jax.lax.stop_gradient(model["critic"])
    critic_loss = nnx.softplus(-critic(real["point"])) + nnx.softplus(
        critic(jax.lax.stop_gradient(fake))
    )
    generator_loss = nnx.softplus(-fixed_critic(fake))
    off_ring = jnp.abs(jnp.linalg.norm(fake, axis=-1) - RADIUS)
    metrics = {"critic": critic_loss, "generator": generator_loss, "off_ring": off_ring}
    return critic_loss + generator_loss, metrics


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000)
    args = parser.parse_args()

    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 2**16)
    ring = {"point": RADIUS * np.stack([np.cos(angles), np.sin(angles)], -1, dtype=np.float32)}
    optimizers = {"generator": optax.adam(3e-4, b1=0.5), "critic": optax.adam(2e-3, b1=0.5)}
    optimizer = optax.partition(optimizers, {name: name for name in optimizers})

    trainer = treadle.Trainer(make_model, optimizer, loss)
    result = trainer.fit(data.Loader(ring, 256, shuffle=True), steps=args.steps)
    first, last = result.history[0]["off_ring"], result.history[-1]["off_ring"]
    print(f"After {result.steps} steps, distance from the ring went from {first:.3f} to {last:.3f}")


if __name__ == "__main__":
    main()
