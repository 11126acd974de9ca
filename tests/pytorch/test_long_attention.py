"""Attention in blocks of queries, and in causal tiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treadle
from tests import toys
from treadle.pytorch._operations import attention

pytestmark = pytest.mark.usefixtures("quick_compiles")

RNG = np.random.default_rng(0)
LENGTH = 12
QKV = [RNG.normal(size=(2, heads, LENGTH, 4)).astype("float32") for heads in (4, 2, 2)]
SEGMENTS = np.sort(RNG.integers(3, size=(2, LENGTH)))
CASES = {
    "packed": {
        "is_causal": True,
        "same_document": (SEGMENTS[:, :, None] == SEGMENTS[:, None, :])[:, None],
    },
    "padding": {"mask": (SEGMENTS < 2)[:, None, None]},
    "a query with no key": {"mask": np.tri(LENGTH, k=-1, dtype=bool)},
    "bias": {"mask": RNG.normal(size=(4, LENGTH, LENGTH)).astype("float32"), "scale": 0.3},
}


@pytest.fixture(autouse=True)
def forget_traces_made_with_other_constants():
    yield
    jax.clear_caches()


def loss(qkv, options):
    options = {n: jnp.asarray(x) if isinstance(x, np.ndarray) else x for n, x in options.items()}
    attended = attention.attention(*qkv, enable_gqa=True, key=jax.random.key(0), **options)
    return jnp.sin(attended).sum(), attended


@pytest.mark.parametrize("name", CASES)
def test_blocks_give_the_values_and_gradients_of_the_whole(name, monkeypatch):
    def run():
        return jax.jit(jax.grad(lambda qkv: loss(qkv, CASES[name]), has_aux=True))(QKV)

    whole = run()
    monkeypatch.setattr(attention, "_LONG", 8)
    monkeypatch.setattr(attention, "_QUERIES_PER_BLOCK", [5, 4])
    jax.clear_caches()
    assert "scan" in str(jax.make_jaxpr(lambda: loss(QKV, CASES[name]))())
    toys.assert_close(run(), whole)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("tile", "long", "count"), [(12, 99, 2), (4, 99, 3), (1, 8, 4)])
def test_causal_tiles_give_those_of_the_whole(name, tile, long, count, monkeypatch):
    def gradient():
        return jax.jit(jax.grad(lambda qkv: loss(qkv, options), has_aux=True))

    options = CASES[name] | {"is_causal": True}
    whole = gradient()(QKV)
    for constant, value in {"_TILE": tile, "_LONG": long, "_QUERIES_PER_BLOCK": [1]}.items():
        monkeypatch.setattr(attention, constant, value)
    jax.clear_caches()
    with jax.set_mesh(treadle.Layout(devices=jax.devices()[:1]).mesh):
        assert str(jax.make_jaxpr(lambda: loss(QKV, options))()).count("reduce_max") == count
        toys.assert_close(gradient()(QKV), whole)


def test_memory_grows_linearly_with_the_sequence():
    def scratch(length):
        qkv = [jax.ShapeDtypeStruct((1, 4, length, 16), "float32")] * 3
        gradient = jax.jit(jax.grad(lambda qkv: loss(qkv, {"is_causal": True})[0]))
        return gradient.lower(qkv).compile().memory_analysis().temp_size_in_bytes

    assert scratch(8192) < 4.5 * scratch(2048)
