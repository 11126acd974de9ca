"""What is read off an exported graph: other names for its operations, and facts about attention."""

import jax
import numpy as np
import pytest

import treadle
from tests.pytorch.architectures import TOKENS, build, torch
from treadle.pytorch import LanguageModel

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_compiles")]

F = torch.nn.functional
X = np.random.default_rng(0).normal(size=(2, 2, 6, 4)).astype("float32")


class Function(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def agreeing(fn):
    """The graph of `fn`, once its value and gradient have been compared with PyTorch's."""
    model, x = treadle.from_torch(Function(fn)), torch.tensor(X, requires_grad=True)
    (expected := fn(x)).sin().sum().backward()
    value, pull_back = jax.vjp(model, X)
    np.testing.assert_allclose(value, expected.detach().numpy(), atol=1e-5, strict=True)
    np.testing.assert_allclose(pull_back(np.cos(value))[0], x.grad, atol=1e-5)
    return model.capture_call("", (X,), {})[0].graph


def without_gradient(x):
    with torch.no_grad():
        same, copies = (
            x.to(x.dtype, True).contiguous().flatten(1, 1),
            (x.half(), x.to(x.dtype, copy=True)),
        )
        copies += (x.transpose(0, 1).contiguous(),)
    return same * sum(copies)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.transpose(-1, 1).flatten(1, 2).unflatten(0, (1, 2)).reshape(-1, 3),
        lambda x: x.split(4, 2)[1].sum((2, 3), True) * x.chunk(3, -1)[1],
        lambda x: (x * 3).long().type_as(x) * x + x.new_ones(4) * torch.arange(3.5),
        lambda x: F.dropout(x, 0.5, training=False) * F.dropout(x, 0.0) * ((x > 0) & (x < 1)),
        lambda x: F.conv2d(x, x[:, :1, :3, :3], None, 2, 1, groups=2),
        lambda x: x.diff(dim=2, prepend=x[:, :, :1]) + (x > 0).diff(append=x[..., :1] > 1),
        lambda x: x * (x.long() * 2**33).div(2**33),
        without_gradient,
    ],
)
def test_common_operations_need_no_second_trace(fn, monkeypatch):
    monkeypatch.delattr(torch.export.ExportedProgram, "run_decompositions")
    assert agreeing(fn).nodes


def test_a_change_in_place_reaches_every_view():
    def fn(x):
        flat = (y := x * 2).reshape(-1)
        y.mul_(x)
        return flat

    assert agreeing(fn).nodes


def test_dropout_is_kept():
    dropped = treadle.from_torch(torch.nn.Dropout(0.25).train())(np.ones(4000, "float32"))
    assert np.unique(dropped) == pytest.approx([0, 4 / 3])
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.03)


def attention_in(graph):
    return next(node for node in graph.nodes if "attention" in node.target)


@pytest.mark.parametrize(
    ("mask", "is_causal", "is_kept"),
    [
        (lambda x, at: at[:, None] >= at, True, False),
        (lambda x, at: (at[:, None] >= 0).expand(6, 6), False, False),
        (lambda x, at: (at[:, None] >= at) & (at[:, None] < at + 3), True, True),
        (lambda x, at: (at[:, None] >= at) & ((x[..., None, :, 0] > 0) | (at == 0)), True, True),
        (lambda x, at: (at[:, None] >= at) | (x[..., None, :, 0] > 0), False, True),
        (lambda x, at: at[:, None] + 1 >= at, False, True),
        (lambda x, at: (at[:, None] >= at) | (torch.rand(6) > 2), False, True),
        (lambda x, at: (at[:, None] >= at).float(), False, True),
    ],
)
def test_what_a_mask_is_known_to_hide(mask, is_causal, is_kept):
    graph = agreeing(lambda x: F.scaled_dot_product_attention(x, x, x, mask(x, torch.arange(6))))
    assert (attention_in(graph).args[5], bool(attention_in(graph).args[3])) == (is_causal, is_kept)


@pytest.mark.parametrize(
    ("axis", "heads", "is_shared"), [(2, 4, True), (1, 4, False), (2, 1, False)]
)
def test_keys_that_are_repeated_for_neighbouring_heads_are_shared(axis, heads, is_shared):
    def fn(x):
        repeated = x.unsqueeze(axis).expand(2, 2, 2, 6, 4).reshape(2, 4, 6, 4)
        return F.scaled_dot_product_attention(torch.cat([x, -x], 1)[:, :heads], repeated, repeated)

    assert attention_in(agreeing(fn)).kwargs.get("enable_gqa", False) == is_shared


def test_packed_rows_are_known_to_be_causal(monkeypatch):
    model, graphs = treadle.from_torch(build("mistral")), []
    monkeypatch.setattr(type(model), "run_graph", lambda _, graph, *__: [graphs.append(graph)])
    LanguageModel(model).logits(TOKENS, np.ones_like(TOKENS))
    assert attention_in(graphs[0]).args[5] is True
