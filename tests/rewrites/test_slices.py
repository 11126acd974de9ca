"""Only the rows that a slice keeps are computed, and nothing else changes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.rewrites.compare import assert_same, integers, operations, rewritten, with_gradients
from treadle.rewrites import _slices
from treadle.step._costs import count_flops

pytestmark = pytest.mark.usefixtures("quick_compiles")

X, W = integers((2, 16, 16)) / 4, integers((16, 16), 1) / 4


@pytest.fixture(autouse=True)
def small_arrays_count(monkeypatch):
    monkeypatch.setattr(_slices, "MIN_SIZE", 1)


def layer(x, w):
    query, keys, values = ((x @ (w * n)).reshape(2, 16, 2, 8).swapaxes(1, 2) for n in (1, 2, 3))
    scores = jnp.where(jnp.tri(16, dtype=bool), query @ keys.swapaxes(2, 3) / 16, -1e9)
    x = x + (jax.nn.softmax(scores) @ values).swapaxes(1, 2).reshape(x.shape)
    kept = jax.random.bernoulli(jax.random.key(0), 0.5, x.shape)
    return jax.nn.standardize(x + jnp.where(kept, jax.nn.gelu(x @ w + w[0]) @ w, 0))


CHEAPER = {
    "the first token": lambda x, w: layer(x, w)[:, 0],
    "the last two": lambda x, w: layer(x, w)[:, -2:],
    "a column": lambda x, w: jnp.tanh(x @ w)[..., 3],
    "an axis that both operands share": lambda x, w: jnp.einsum("atd,te->tade", x, w)[5],
    "a slice of a slice": lambda x, w: (x @ w)[:, 2:4][..., 1],
    "the same rows twice": lambda x, w: (y := x @ w)[:, 1] * (y + 1)[:, 1],
    "beside a row that is broadcast": lambda x, w: (x @ w + x.sum(1, keepdims=True))[:, 7],
}
NO_CHEAPER = {
    "two different rows": lambda x, w: (y := x @ w)[:, 0] + y[:, 1],
    "a row and the whole": lambda x, w: (y := x @ w)[:, 0] + y.mean(1),
    "a softmax along the rows": lambda x, w: jax.nn.softmax(x @ w, 1)[:, 0],
    "a running sum": lambda x, w: (x @ w).cumsum(1)[:, 3],
    "axes that are merged": lambda x, w: (x @ w).reshape(16, 32)[3],
    "every eighth row": lambda x, w: (x @ w)[:, ::8],
}


@pytest.mark.parametrize("name", CHEAPER | NO_CHEAPER)
def test_values_and_gradients_are_equal(name):
    fn = (CHEAPER | NO_CHEAPER)[name]
    assert_same(fn, X, W, tolerance=2e-4)
    before, after = (count_flops(jax.make_jaxpr(f(fn))(X, W)) for f in (with_gradients, rewritten))
    assert after < 0.7 * before if name in CHEAPER else after == before


def test_an_operation_with_an_effect_still_sees_every_row():
    seen = []

    def fn(x, w):
        jax.debug.callback(seen.append, y := x @ w)
        return (y @ w)[:, 0]

    assert "debug_callback" in [eqn.primitive.name for eqn in operations(rewritten(fn), X, W)]
    jax.block_until_ready(jax.jit(rewritten(fn))(X, W))
    jax.effects_barrier()
    np.testing.assert_array_equal(seen[0], X @ W)
