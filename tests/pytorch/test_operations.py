"""Each operation alone against PyTorch, over varied arguments: values, types and gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treadle
from treadle.pytorch._operations import TABLE, find
from treadle.rewrites._interpreter import rewrite

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
pytest.importorskip("transformers.integrations.moe", reason="transformers is not installed")
F = torch.nn.functional
aten = torch.ops.aten

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_compiles")]

_rng = np.random.default_rng(0)


def floats(*shape):
    return _rng.normal(size=shape).astype(np.float32)


def ints(low, high, *shape):
    return _rng.integers(low, high, shape).astype(np.int32)


KINKS = np.array([-100, -3, -1, -0.5, 0, 0.5, 1, 1.5, 2.5, 3, 6, 100], np.float32)
UNIT = np.linspace(0.1, 0.9, 6, dtype=np.float32)
TIES = np.array([[1, 3, 3, 0], [2, 2, -1, -1], [0, 0, 0, 0]], np.float32)


def each(names, *args):
    return [getattr(torch, name)(*args) for name in names.split()]


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def recurrent(name, gates, x, h, w):
    """Two layers both ways with biases, and one plain layer. Every weight is cut from `w`."""

    def weights(width, biases):
        return [w[: 3 * gates, :width], w[-3 * gates :, -3:], *w.T[:biases, : 3 * gates]]

    def state(count):
        return (h[:count], h[:count] / 2) if name == "lstm" else h[:count]

    run, deep = getattr(torch, name), weights(4, 2) * 2 + weights(6, 2) * 2
    return [
        *run(x, state(4), deep, True, 2, 0.0, False, True, True),
        *run(x.transpose(0, 1), state(1), weights(4, 0), False, 1, 0.0, False, False, False),
    ]


# Each case is a function that returns a list of results, and its inputs.
CASES = {
    "smooth functions": (
        lambda x: [
            *each("acos asin asinh atan atanh cos cosh erf erfc erfinv exp exp2 expm1 lgamma", x),
            *each("log log10 log1p log2 neg reciprocal rsqrt sigmoid sin sinh sqrt tan tanh", x),
            torch.acosh(x + 1),
            *(x**power for power in (2, 3.0, -1, 0.5)),
            2**x,
            x ** x.flip(0),
        ],
        UNIT,
    ),
    "kinks": (
        lambda x: [
            *each("abs ceil floor relu round sign trunc", x),
            x.round(decimals=-1),
            x.clamp(-1, 1),
            x.clamp(min=0),
            x.clamp(max=x.flip(0) + 0.1),
            x * x.detach(),
            F.hardtanh(x),
            F.relu6(x),
            F.hardsigmoid(x),
            F.hardswish(x),
            F.leaky_relu(x, 0.2),
            F.elu(x, 0.5),
            F.selu(x),
            F.celu(x, 2.0),
            F.gelu(x),
            F.gelu(x, approximate="tanh"),
            F.silu(x),
            F.mish(x),
            F.softplus(x, 2, 5),
            F.logsigmoid(x),
            F.prelu(x, x[:1]),
        ],
        KINKS,
    ),
    "arithmetic": (
        lambda a, b, n: [
            *each("add sub mul div maximum minimum atan2 hypot fmod remainder", a, b),
            *each("add mul div eq ne lt le gt ge", a, n),
            torch.add(a, b, alpha=2),
            torch.sub(a, 3, alpha=0.5),
            1 - a,
            torch.div(a, b, rounding_mode="floor"),
            torch.div(a, b, rounding_mode="trunc"),
            torch.where(a > 0, a, b),
            torch.where(a > 0, 1.0, n),
            a.masked_fill(b > 0, -2),
            *each("isnan isinf", (a.detach() / (n - n[0])).log()),
            (a.half() * 2).float(),
            a.long(),
            a.bool(),
        ],
        floats(3, 4),
        floats(4),
        ints(1, 4, 4),
    ),
    "integers": (
        lambda a, b: [
            *each("add sub mul div fmod remainder floor_divide maximum eq lt", a, b),
            *each("bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor", a, b),
            *each("bitwise_not logical_not abs sign sin", a),
            *each("bitwise_left_shift bitwise_right_shift", a, b.abs()),
            a << 2,
            a >> 1,
            torch.div(a, b, rounding_mode="trunc"),
            a * 0.5,
            a.to(torch.uint8),
            a.cumsum(1),
            (a > 0).cumsum(0),
            (a > 0).sum(),
            a.argmax(1),
            a.argmin(),
            a.sort(1).values,
            a.max(0).values,
            a[:, b.abs() % 4],
            a.gather(1, a.abs() % 4),
            a.scatter_add(1, a.abs() % 4, a),
            a.scatter(0, b.abs()[None] % 3, 5),
            a.index_select(1, b.abs() % 4),
            assigned(a, (slice(1, 3), 0), 7),
            assigned(a, a > 0, 0),
            a.clamp(-2, 3) ** 3,
            b.abs() ** b.abs(),
            a.prod(1),
            a.topk(2).values,
            a @ a.T,
            F.pad(a, (1, 0), value=-100).roll(1, 1),
            torch.isin(a, b),
            F.one_hot(b.abs(), 5),
            torch.bucketize(a, torch.tensor([-2, 0, 3]), right=True),
            torch.bucketize(a / 2, torch.tensor([-2.0, 0, 3])),
        ],
        ints(-9, 9, 3, 4),
        np.array([2, -3, 4, 1], np.int32),
    ),
    "integers beyond 32 bits": (
        lambda a: [
            a * 2654435761 % 1009,
            ((a << 20) ^ (a * a)) >> 33,
            (a * a).sum() // 10**12,
            (a * a).cumsum(0) % 97,
            (a * a).sort().indices,
            (a * a).argmax(),
            (a * a)[torch.tensor([2, 0])] % 101,
            (a * a).float(),
            (a.float() * 1024).long() // 2**20,
            a + a > 0,
        ],
        np.array([2**31 - 1, -(2**30), 123456789], np.int32),
    ),
    "reductions": (
        lambda x, ties: [
            *each("sum mean prod amax amin var std max min argmax norm", x),
            *each("sum mean prod cumsum cumprod logsumexp softmax log_softmax", x, -2),
            x.sum((0, 2), keepdim=True),
            x.diff(2, 1, prepend=x * 2),
            x.var(1, correction=0, keepdim=True),
            (x > 1).any(1),
            (x > -1).all(),
            *(torch.linalg.vector_norm(ties, order, 1) for order in (1, 2, 3, float("inf"))),
            ties.detach().histc(3, 0, 2),
            x.detach().histc(5),
            ties.amax(1),
            ties.argmin(1, keepdim=True),
            *ties.max(1),
            *ties.min(-1, keepdim=True),
            *ties.sort(dim=1, descending=True, stable=True),
            *x.sort(0),
            *x.topk(2),
            *x.topk(1, 1, largest=False),
        ],
        floats(2, 3, 4),
        TIES,
    ),
    "shapes": (
        lambda x: [
            x.reshape(-1, 6),
            x[:, None].squeeze(),
            x[:1].expand(2, 5, -1, -1),
            x.permute(2, 0, -2),
            x.flip(0, -1),
            x.roll((1, -2), (0, 2)),
            x.roll(3),
            x.repeat(2, 1, 2, 1),
            x.repeat_interleave(2, 1),
            torch.cat([x, x.new_zeros(0), x[:, :1]], -2),
            torch.stack([x, x], 1),
            *x.split([1, 3], -1),
            *x.chunk(2, 1),
            x[:, -2:, 1::2],
            x[-1, :, 5:],
            assigned(x, (slice(None), slice(1, None, 2)), 7.0),
            assigned(x, (..., -1), x[..., 0]),
            x.clone().copy_(x[0]),
            x.diagonal(1, 1, 2),
            torch.diagonal_scatter(x, x[:, :2, 0], -1, 1, 2),
            x.triu(1),
            x.unfold(2, 2, 2),
            x.unfold(0, 1, 1),
            x.as_strided((3, 3), (2, 5), 1),
            x.transpose(0, 2).as_strided((4, 2), (1, 4)),
            F.pad(x, (1, -1, 0, 2), value=0.5),
            *(F.pad(x, (2, 1), mode) for mode in ("reflect", "replicate", "circular")),
            F.pixel_shuffle(x.permute(2, 0, 1), 2),
            F.unfold(x[None], 2, padding=1),
            aten.alias(x),
        ],
        floats(2, 3, 4),
    ),
    "creation": (
        lambda x: [
            torch.arange(5),
            torch.arange(1, -2, -0.25),
            torch.linspace(0, 1, 5),
            torch.eye(3),
            torch.full((2,), 7),
            torch.ones_like(x, dtype=torch.bool),
            torch.scalar_tensor(3),
            torch.tensor([1.5, 2]),
            torch.empty(0, 2),
            torch.empty_like(x[:0]),
            torch.empty_strided((0,), (1,)),
        ],
        floats(3),
    ),
    "indexing": (
        lambda x, i, order: [
            F.embedding(i, x),
            F.embedding(i, x, padding_idx=1, scale_grad_by_freq=True),
            x.index_select(-1, i[0]),
            x.gather(1, i),
            x[i, -1 - i],
            x[:, i],
            assigned(x, order, x),
            assigned(x, x > 0, 0.5),
            assigned(x, (slice(None), x[0] > 0), -1.0),
            assigned(x, order > 1, x[:2]),
            x.index_put((i[0],), x[:3], accumulate=True),
            x.index_add(0, i[0], x[:3]),
            x.masked_scatter(x > 0, x.T),
            x.scatter(1, order[None], x[:1, :4]),
            x.scatter(0, i, 2.0),
            x.scatter_add(-1, i, x[:2, :3]),
            *(
                x.scatter_reduce(0, i, x[:2, :3] * 2, how, include_self=own)
                for how in ("sum", "mean", "amax", "amin")
                for own in (True, False)
            ),
        ],
        floats(4, 5),
        np.array([[0, 1, 1], [3, 1, 0]], np.int32),
        np.array([2, 0, 3, 1], np.int32),
    ),
    "products": (
        lambda x, w: [
            F.linear(x, w),
            F.linear(x[0, 0], w, w[:, 0]),
            x @ w.T,
            x[..., :1] @ w[:1],
            x @ w[0],
            torch.mm(x[0], w.T),
            torch.bmm(x, x.mT),
            torch.addmm(w[:, 0], x[0], w.T),
            torch.addmm(w[:, 0], x[0], w.T, beta=0.5, alpha=2),
            torch.baddbmm(x[..., :3], x, x.mT, beta=0),
            torch.einsum("b i d, ...d -> bi...", x, w),
        ],
        floats(2, 3, 4),
        floats(5, 4),
    ),
    "experts": (
        lambda x, w, ends: [
            torch.ops.transformers.grouped_mm_fallback(x, w, ends.int()),
            F.grouped_mm(x.bfloat16().round(), w.bfloat16().round(), offs=ends.int())
            .detach()
            .float(),
        ],
        floats(6, 8),
        floats(3, 8, 8),
        np.array([2, 2, 6], np.int32),
    ),
    "attention": (
        lambda q, k, bias: (
            [
                F.scaled_dot_product_attention(q, k, k.flip(2), **options)
                for options in (
                    {},
                    {"is_causal": True},
                    {"scale": 0.3, "attn_mask": bias},
                    {"attn_mask": (bias > 0) & (torch.arange(3) > 0)[:, None]},
                    {"attn_mask": bias.masked_fill((torch.arange(3) == 1)[:, None], -torch.inf)},
                )
            ]
            + [F.scaled_dot_product_attention(q, k[:, :2], k[:, 2:], enable_gqa=True)]
        ),
        floats(2, 4, 3, 6),
        floats(2, 4, 5, 6),
        floats(3, 5),
    ),
    "convolution": (
        lambda x, w: [
            F.conv2d(x, w, w[:, 0, 0, 0], (2, 1), (1, 2), (1, 2), 2),
            F.conv2d(x[:, :2], w[..., :2], padding="same"),
            F.conv1d(x[:, :, 0], w[:, :1, 0], groups=4),
            F.conv3d(x[:, None], w[:, None], stride=2),
            F.conv_transpose2d(x, w, w[:, 0, 0, 0], 2, 1, (1, 0), 2, (1, 2)),
            F.conv_transpose1d(x[:, :, 0], w[:, :, 0], stride=3),
        ],
        floats(2, 4, 6, 7),
        floats(4, 2, 3, 3),
    ),
    "pooling": (
        lambda x: [
            F.max_pool1d(x[0], 2),
            F.max_pool2d(x, 3, 2, 1),
            F.max_pool2d(x.relu(), 2, ceil_mode=True),
            F.max_pool2d(x, (2, 3), 1, dilation=2),
            F.max_pool3d(x, 2, 1),
            *F.max_pool1d(x[0], 3, 2, 1, return_indices=True),
            *F.max_pool2d(x, 2, 3, 1, ceil_mode=True, return_indices=True),
            *F.max_pool3d(x, 2, return_indices=True),
            F.avg_pool1d(x[0], 3, 2, 1, True),
            F.avg_pool2d(x, 3, 2, 1, True, False),
            F.avg_pool2d(x, (2, 3), divisor_override=5),
            F.avg_pool2d(x, 1280, ceil_mode=True),
            F.avg_pool3d(x, 2, ceil_mode=True),
            F.adaptive_avg_pool1d(x[0], 3),
            F.adaptive_avg_pool2d(x, (3, 9)),
            F.adaptive_avg_pool3d(x, 1),
            *F.adaptive_max_pool2d(x, (4, 2), return_indices=True),
            F.adaptive_max_pool3d(x, 2),
        ],
        floats(2, 3, 6, 7),
    ),
    "resampling": (
        lambda x: (
            [
                F.interpolate(y, **size, mode=mode)
                for y, linear in ((x[0], "linear"), (x, "bilinear"), (x[None], "trilinear"))
                for mode, size in (
                    ("nearest", {"size": 9}),
                    ("nearest-exact", {"scale_factor": 0.7}),
                    (linear, {"scale_factor": 1.6}),
                )
            ]
            + [
                F.interpolate(x, (3, 10), mode=mode, **options)
                for mode in ("bilinear", "bicubic")
                for options in ({}, {"align_corners": True}, {"antialias": True})
            ]
        ),
        floats(2, 3, 6, 7),
    ),
    "normalization": (
        lambda x, w: [
            F.layer_norm(x, (5,)),
            F.layer_norm(x, (4, 5), x[0], x[1], 0.1),
            F.rms_norm(x, (5,), x[0, 0]),
            F.group_norm(x, 2, w[0], w[1]),
            F.instance_norm(x),
            F.normalize(x),
            F.batch_norm(x, None, None, w[0], None, True),
            F.batch_norm(x, w[0].detach(), w[1].detach().exp(), w[0], w[1]),
            F.batch_norm(x, mean := torch.zeros(4), var := torch.ones(4), None, w[1], True, 0.3),
            mean,
            var,
        ],
        floats(3, 4, 5),
        floats(2, 4),
    ),
    "losses": (
        lambda x, y: [
            F.cross_entropy(x, y),
            F.cross_entropy(x, y, x[0].detach().exp(), label_smoothing=0.1, reduction="none"),
            F.mse_loss(x, x.flip(0)),
            F.binary_cross_entropy_with_logits(x.round(), x.sigmoid()),
            F.binary_cross_entropy_with_logits(
                x, (x > 0).float(), torch.arange(5.0), pos_weight=torch.arange(5.0), reduction="sum"
            ),
        ],
        floats(4, 5),
        np.array([0, -100, 4, 2], np.int32),
    ),
    **{
        name: (
            functools.partial(recurrent, name, gates),
            floats(2, 5, 4),
            floats(4, 2, 3),
            floats(12, 6) / 2,
        )
        for name, gates in {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}.items()
    },
}

DRAWS = 4000
RANDOM = (
    lambda x: [
        F.dropout(x, 0.25),
        F.dropout1d(x[:, None], 0.5),
        torch.rand(DRAWS),
        torch.rand_like(x),
        torch.randn(DRAWS),
        torch.randn_like(x),
        torch.empty(DRAWS).uniform_(-1, 3),
        torch.empty(DRAWS).normal_(2, 3),
        torch.normal(x, 0.5),
        torch.bernoulli(x / 5),
        torch.empty(DRAWS).bernoulli_(0.7),
        torch.randint(3, 9, (DRAWS,)),
        torch.randint(4, (DRAWS,)),
        torch.randperm(DRAWS),
    ],
    np.ones(DRAWS, np.float32),
)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@functools.cache
def imported(function):
    return treadle.from_torch(Function(function))


def tensor(array):
    if array.dtype == np.int32:
        return torch.tensor(array, dtype=torch.int64)
    return torch.tensor(array, requires_grad=True)


@pytest.mark.filterwarnings("ignore:The module returns products", "ignore:Using padding")
@pytest.mark.parametrize("name", CASES)
def test_values_types_and_gradients_match(name):
    function, *inputs = CASES[name]
    tensors = list(map(tensor, inputs))
    expected = function(*tensors)
    rng = np.random.default_rng(1)
    weights = {i: rng.normal(size=y.shape) for i, y in enumerate(expected) if y.requires_grad}

    def total(*arrays):
        # Going through the interpreter, as a step does, binds every operation a second time.
        results = rewrite(imported(function), {})(*arrays)
        return sum(((results[i] * w).sum() for i, w in weights.items()), jnp.float32(0)), results

    grads, results = jax.jit(jax.grad(total, range(len(inputs)), True, allow_int=True))(*inputs)
    for index, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        theirs = theirs.detach().numpy()
        assert ours.dtype == jax.dtypes.canonicalize_dtype(theirs.dtype), index
        assert ours.shape == theirs.shape, index
        tolerance = 2e-5 * (theirs.dtype.kind == "f")
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=f"result {index}")
    if weights:
        sum((expected[i] * torch.tensor(w)).sum() for i, w in weights.items()).backward()
    for ours, given in zip(grads, tensors, strict=True):
        if given.grad is not None:
            np.testing.assert_allclose(ours, given.grad, 1e-4, 1e-4, equal_nan=False)


def test_random_operations_have_pytorchs_distributions_and_draw_apart():
    function, x = RANDOM
    drawn = imported(function)(x)
    for index, (ours, theirs) in enumerate(zip(drawn, function(torch.tensor(x)), strict=True)):
        ours, theirs = np.asarray(ours, float), theirs.numpy().astype(float)
        assert ours.mean() == pytest.approx(theirs.mean(), abs=0.1 * theirs.std()), index
        assert ours.std() == pytest.approx(theirs.std(), rel=0.1), index
    assert not np.array_equal(drawn[2], drawn[3])
    assert not np.array_equal(drawn[2], imported(function)(x)[2])


def test_every_entry_of_the_table_is_in_some_case():
    reached = set()
    for function, *inputs in (*CASES.values(), RANDOM):
        captured, _ = imported(function).capture_call("", inputs, {})
        reached.update(find(node.target) for node in captured.graph.nodes)
    assert sorted(TABLE.keys() - reached) == []
