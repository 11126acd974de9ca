import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treadle
from treadle import data, plugins, text
from treadle.rewrites import autocast
from treadle.text import _counted, _cross_entropy

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(_cross_entropy, "_WIDEST_BLOCK", 16)
    monkeypatch.setattr(_cross_entropy, "_NARROWEST_BLOCK", 4)
    monkeypatch.setattr(_cross_entropy, "_FEW_LOGITS", 0)


def make_model(vocabulary=96, width=8):
    rng = np.random.default_rng(0)
    shapes = {"table": (vocabulary, width), "head": (vocabulary, width), "bias": (vocabulary,)}
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def make_batch(vocabulary=96, rows=8, length=6):
    rng = np.random.default_rng(1)
    tokens = rng.integers(0, vocabulary, (rows, length), np.int32)
    tokens[0, 1:3] = 0, vocabulary - 1
    return {"tokens": tokens, "weights": rng.integers(0, 3, tokens.shape).astype(np.float32)}


def blockwise(model, batch, softcap=None):
    hidden = model["table"][batch["tokens"]]
    return text.next_token_loss(hidden, batch, model["head"], bias=model["bias"], softcap=softcap)


def plain(model, batch, softcap=None):
    logits = model["table"][batch["tokens"][:, :-1]] @ model["head"].T + model["bias"]
    logits = logits if softcap is None else softcap * jnp.tanh(logits / softcap)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["tokens"][:, 1:])
    return treadle.Weighted(losses, batch["weights"][:, 1:]), {}


def mean(loss, *args):
    def of(model, batch):
        losses, _ = loss(model, batch, *args)
        return (losses.values * losses.weights).sum() / losses.weights.sum()

    return jax.jit(jax.value_and_grad(of))


def assert_alike(found, expected, tolerance=1e-5):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("vocabulary", "softcap"), [(96, None), (97, 3.0), (11, 3.0)])
def test_value_and_gradient_are_the_plain_ones(small_blocks, vocabulary, softcap):
    given = make_model(vocabulary), make_batch(vocabulary)
    assert_alike(mean(blockwise, softcap)(*given), mean(plain, softcap)(*given))


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"plugins": [plugins.Accumulate(2)], "layout": {"fsdp": 2, "data": 2}}, 1e-5),
        ({"plugins": [plugins.MixedPrecision(), plugins.Freeze("head")]}, 2e-2),
    ],
    ids=["accumulate-fsdp", "bfloat16-frozen"],
)
def test_a_step_is_the_plain_step(small_blocks, options, tolerance):
    shape = options.get("layout", {"data": 1})
    layout = treadle.Layout(**shape, devices=jax.devices()[: np.prod([*shape.values()])])
    ended = []
    for loss in (blockwise, plain):
        step = treadle.Step(
            make_model(), optax.sgd(1.0), loss, plugins=options["plugins"], layout=layout
        )
        state, metrics = step(step.init(), make_batch())
        ended.append((state.params, metrics["loss"]))
        if loss is blockwise:
            assert metrics["perplexity"] == pytest.approx(np.exp(metrics["loss"]), rel=1e-5)
    assert_alike(*ended, tolerance)


@pytest.mark.parametrize(("vocabulary", "softcap"), [(96, None), (97, 3.0)])
def test_the_gradient_with_a_frozen_head_is_the_plain_one(small_blocks, vocabulary, softcap):
    model, batch = make_model(vocabulary), make_batch(vocabulary)

    def frozen(loss):
        return mean(lambda table, batch: loss({**model, "table": table}, batch, softcap))

    assert_alike(frozen(blockwise)(model["table"], batch), frozen(plain)(model["table"], batch))


@pytest.mark.parametrize("trained", [["table"], ["table", "head", "bias"]])
def test_one_cpu_computes_the_logits_of_the_tokens_that_count(small_blocks, monkeypatch, trained):
    monkeypatch.setattr(_counted, "_MIN_TOKENS", 1)
    model, batch, places = make_model(97), make_batch(97), np.random.default_rng(0).permutation(40)
    some = {name: model[name] for name in trained}
    found, expected = (
        mean(lambda some, batch, loss=loss: loss(model | some, batch, 3.0))
        for loss in (blockwise, plain)
    )
    with jax.set_mesh(treadle.Layout(devices=jax.devices()[:1]).mesh):
        assert "tensor<10x14xf32>" in found.lower(some, batch).as_text()
        for count in (1, 10, 11, 20, 21, 25, 26, 30, 31, 40):
            batch["weights"][:, 1:] = ((places < count) * (1 + places % 3)).reshape(8, 5)
            assert_alike(found(some, batch), expected(some, batch))


def test_a_trained_head_that_is_larger_than_its_logits_keeps_them(small_blocks, monkeypatch):
    monkeypatch.setattr(_cross_entropy, "_FEW_LOGITS", 1000)
    given = make_model(width=64), make_batch()
    assert mean(blockwise).lower(*given).as_text().count("stablehlo.dot_general") == 3
    assert_alike(mean(blockwise)(*given), mean(plain)(*given))


def test_a_token_that_does_not_count_has_the_loss_zero():
    losses, _ = blockwise(make_model(), make_batch())
    np.testing.assert_array_equal(losses.values == 0, losses.weights == 0)


def test_a_frozen_head_in_bfloat16_keeps_the_gradient_of_confident_tokens(small_blocks):
    head, batch = make_model(width=64)["head"], {"tokens": make_batch()["tokens"]}
    head /= np.linalg.norm(head, axis=1, keepdims=True)
    hidden = 12 * head[batch["tokens"][:, 1:]]

    def loss(hidden):
        return text.next_token_loss(hidden, batch, head)[0].values.mean()

    exact = jax.grad(
        lambda h: optax.softmax_cross_entropy_with_integer_labels(
            h @ head.T, batch["tokens"][:, 1:]
        ).mean()
    )(hidden)
    assert loss(hidden) < 0.01
    rounded = jax.jit(jax.grad(autocast(loss, "bfloat16")))(hidden)
    assert np.linalg.norm(rounded - exact) < 0.03 * np.linalg.norm(exact)


def test_a_frozen_head_has_its_logits_computed_once(small_blocks):
    def products(trained):
        def of(some, model, batch):
            return blockwise({**model, **some}, batch)[0].values.sum()

        model = make_model()
        lowered = jax.jit(jax.grad(of)).lower({n: model[n] for n in trained}, model, make_batch())
        dots = [line for line in lowered.as_text().splitlines() if "stablehlo.dot_general" in line]
        return sum("batching_dims" not in line for line in dots)

    assert (products(["table"]), products(["table", "head"])) == (2, 4)


@pytest.mark.slow
def test_scratch_memory_is_under_a_fifth_of_the_plain_loss():
    model = jax.eval_shape(lambda: jax.tree.map(jnp.zeros_like, make_model(128_000, 256)))
    batch = make_batch(128_000, rows=8, length=1024)
    lean, whole = (
        mean(loss).lower(model, batch).compile().memory_analysis().temp_size_in_bytes
        for loss in (blockwise, plain)
    )
    assert lean < whole / 5


def test_padding_and_the_first_token_of_a_segment_never_count():
    batch = {"tokens": np.ones((1, 6), np.int32), "segments": np.array([[1, 1, 2, 2, 0, 0]])}
    losses, _ = text.next_token_loss(np.zeros((1, 6, 4), np.float32), batch)
    assert losses.weights.tolist() == [[1, 0, 1, 0, 0]]
    batch = {"tokens": batch["tokens"], "mask": batch["segments"] > 0}
    losses, _ = text.next_token_loss(np.zeros((1, 5, 4), np.float32), batch)
    assert losses.weights.tolist() == [[1, 1, 1, 0, 0]]


@pytest.mark.parametrize("odd", [96, -1])
def test_an_id_beyond_the_vocabulary_is_named(odd):
    batch = make_batch()
    batch["tokens"][3, 0] = odd
    batch["weights"][3] = 0
    trainer = treadle.Trainer(make_model(), optax.sgd(0.1), blockwise)
    with pytest.raises(treadle.TreadleError, match=f"token id {odd}, but .* has 96 ids"):
        trainer.fit(data.Loader(batch, 8), steps=2)


def test_wrong_shapes_are_explained():
    batch, hidden = make_batch(), np.zeros((8, 6, 8), np.float32)
    with pytest.raises(treadle.TreadleError, match=r"kernel\.T"):
        text.next_token_loss(hidden, batch, np.zeros((8, 96)))
    with pytest.raises(treadle.TreadleError, match=r"\(8, 6, n\)"):
        text.next_token_loss(hidden[:, :3], batch)
    with pytest.raises(treadle.TreadleError, match=r"has \['ids'\]"):
        text.next_token_loss(hidden, {"ids": batch["tokens"]})
