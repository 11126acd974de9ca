"""The real step, through the compilers of hardware that is not attached."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treadle
from tests import toys
from treadle import Layout, TreadleError, plugins
from treadle.pytorch._operations.attention import attention
from treadle.step._costs import collectives
from treadle.step._estimate import compile_quietly, device_bytes

pytestmark = pytest.mark.slow

HARDWARE = ["h100", "tpu-v5e"]
ROWS = 56  # No weight has an axis of this length, or of half of it.


def gathered_shapes(compiled):
    found = collectives(compiled.as_text(), 4)
    return {shape for each in found if each.kind == "all-gather" for shape, _ in each.arrays}


@pytest.mark.parametrize("kind", toys.KINDS)
@pytest.mark.parametrize("hardware", HARDWARE)
def test_every_kind_of_model_compiles_with_plugins_and_donates_its_state(virtual, hardware, kind):
    layout = Layout(fsdp=4, devices=virtual(hardware, 4))
    model, loss = toys.KINDS[kind]()
    chosen = [
        plugins.MixedPrecision(),
        plugins.Accumulate(2),
        plugins.ClipByNorm(1.0),
        plugins.EMA(0.9),
    ]
    optimizer = optax.inject_hyperparams(optax.adamw)(0.1)
    step = treadle.Step(model, optimizer, loss, plugins=chosen, layout=layout)
    compiled = compile_quietly(step.programs.sizer.trace(toys.examples(ROWS)))
    assert compiled.memory_analysis().alias_size_in_bytes >= device_bytes(step.abstract_state)
    assert not [shape for shape in gathered_shapes(compiled) if {ROWS, ROWS // 2} & set(shape)]


@pytest.mark.parametrize("hardware", HARDWARE)
def test_fsdp_divides_memory_and_no_weight_is_made(virtual, hardware):
    def loss(weights, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0].sum(-1)

    def step(**sizes):
        layout = Layout(**sizes, devices=virtual(hardware, 8))
        return treadle.Step(
            lambda: jnp.zeros((128, 8192, 8192)), optax.adam(0.1), loss, layout=layout
        )

    batch = jax.ShapeDtypeStruct((64, 8192), np.float32)
    copied, split = step(data=8).estimate(batch), step(fsdp=8).estimate(batch)
    assert (copied.weight_bytes, split.weight_bytes) == (2**35, 2**32)
    assert copied.fits is False
    if hardware == "h100":
        assert split.fits
        assert split.peak_bytes < copied.peak_bytes / 6
        # Each layer is gathered for both passes, and its gradient is scattered.
        assert split.moved_bytes == pytest.approx(3 * 2**35 * 7 / 8, rel=0.05)
    with pytest.raises(TreadleError, match="Nothing can run on 8 virtual"):
        step(fsdp=8).init()


@pytest.mark.parametrize("hardware", HARDWARE)
def test_the_memory_of_an_imported_models_attention_grows_linearly(virtual, hardware):
    def loss(weights, x):
        heads = jnp.einsum("btd,nhde->nbhte", x, weights)
        return attention(*heads, is_causal=True, key=jax.random.key(0)).sum((1, 2, 3))

    step = treadle.Step(
        lambda: jnp.zeros((3, 8, 128, 128)),
        optax.sgd(0.1),
        loss,
        plugins=[plugins.MixedPrecision("bfloat16")],
        layout=Layout(devices=virtual(hardware, 1)),
    )
    short, long = (
        step.estimate(jax.ShapeDtypeStruct((2, length, 128), np.float32)).activation_bytes
        for length in (4096, 16384)
    )
    assert 2 * short < long < 5 * short
