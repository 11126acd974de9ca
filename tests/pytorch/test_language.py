"""Packed rows and the split head, against each document run alone in PyTorch."""

import jax
import numpy as np
import optax
import pytest

import treadle
from tests.pytorch.architectures import TOKENS, VOCABULARY, build, torch, transformers
from treadle import TreadleError
from treadle.pytorch import LanguageModel
from treadle.text import _cross_entropy

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_compiles")]

SEGMENTS = np.array([[1, 1, 1, 2, 2, 2, 2, 2], [1, 2, 2, 2, 2, 2, 0, 0]])
SMALL = {"vocab_size": VOCABULARY, "hidden_size": 8, "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gpt2", {}),
        ("opt", {}),
        ("phi", {}),
        ("mistral", {}),
        ("gemma2", {"attn_implementation": "eager"}),
    ],
)
def test_packed_documents_give_the_logits_that_they_give_alone(name, changes):
    module = build(name, **changes)
    lm = LanguageModel(treadle.from_torch(module))
    features = lm.features(TOKENS[:2], SEGMENTS)
    logits = np.asarray(features.logits())
    for row, segment in ((0, 1), (0, 2), (1, 1), (1, 2)):
        inside = SEGMENTS[row] == segment
        alone = module(torch.tensor(TOKENS[None, row, inside])).logits[0].detach()
        np.testing.assert_allclose(logits[row, inside], alone, atol=1e-5)
    np.testing.assert_allclose(lm.logits(TOKENS[:2], SEGMENTS), logits, atol=1e-6)
    part = features.hidden[0] @ features.weight[:5].T
    part = part if features.bias is None else part + features.bias[:5]
    np.testing.assert_allclose(features.finish(part), logits[0, :, :5], atol=1e-6)


def test_it_knows_its_sizes_and_refuses_longer_rows():
    lm = LanguageModel(treadle.from_torch(build("gpt2", n_positions=6)))
    assert (lm.context_length, lm.vocabulary_size) == (6, VOCABULARY)
    with pytest.raises(TreadleError, match="8 tokens, but the context of GPT2LMHeadModel is 6"):
        lm.logits(TOKENS)
    with pytest.raises(TreadleError, match=r"segments has the shape \(2, 8\)"):
        lm.logits(TOKENS, SEGMENTS)


def test_a_head_that_is_more_than_a_linear_layer_has_no_features():
    module = build("gpt2")
    module.lm_head.register_forward_hook(lambda layer, inputs, logits: logits.log_softmax(-1))
    assert LanguageModel(treadle.from_torch(module)).features(TOKENS) is None


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("BloomForCausalLM", {"n_head": 2}, "takes no position_ids"),
        (
            "Lfm2ForCausalLM",
            {"layer_types": ["conv"], "num_attention_heads": 2, "intermediate_size": 8},
            "not all of its layers are attention",
        ),
    ],
)
def test_a_model_that_would_mix_documents_is_refused(kind, settings, reason):
    kind = getattr(transformers, kind)
    lm = LanguageModel(treadle.from_torch(kind(kind.config_class(**SMALL, **settings))))
    with pytest.raises(TreadleError, match=f"cannot keep packed documents apart: .*{reason}"):
        lm.logits(TOKENS[:2], SEGMENTS)


@pytest.mark.parametrize("name", ["bert", "t5", "vit", "lstm"])
def test_other_kinds_of_model_are_refused(name):
    with pytest.raises(TreadleError, match='head="causal-lm"'):
        LanguageModel(treadle.from_torch(build(name)))


@pytest.mark.parametrize("adapters", [[], [treadle.plugins.LoRA("v_proj")]])
@pytest.mark.parametrize("few_logits", [0, 2**23])
def test_a_model_in_bfloat16_has_its_loss_in_float32(adapters, few_logits, monkeypatch):
    for name, value in {"WIDEST_BLOCK": 16, "NARROWEST_BLOCK": 4, "FEW_LOGITS": few_logits}.items():
        monkeypatch.setattr(_cross_entropy, f"_{name}", value)
    module, ids = build("mistral").bfloat16(), torch.tensor(TOKENS).long()
    loss, layout = treadle.text.causal_lm_loss, treadle.Layout(devices=jax.devices()[:1])
    model = treadle.from_torch(module)
    step = treadle.Step(model, optax.sgd(0.1), loss, plugins=adapters, layout=layout)
    state, before = step(step.init(), {"tokens": TOKENS})
    assert before["loss"] == pytest.approx(module(ids, labels=ids).loss.item(), abs=2e-3)
    assert step(state, {"tokens": TOKENS})[1]["loss"] < before["loss"]
