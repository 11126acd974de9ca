"""Cross-entropy from hidden states, a block of the vocabulary at a time.

The blocks divide the vocabulary and not the tokens, so that a batch which is split over devices
stays split, and each row of the head's gradient is summed over the devices only once.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.tree_util import Partial

from treadle.text._counted import on_counted

_WIDEST_BLOCK, _NARROWEST_BLOCK = 4096, 1024
# Up to this many logits are cheaper to keep than to compute twice. So are up to eight times as
# many, if the head is trained and they are no larger than it.
_FEW_LOGITS = 2**23

#: What a model does to each logit after its head, such as a soft cap.
Finish: TypeAlias = Callable[[jax.Array], jax.Array]
# A pytree that takes the losses' cotangent to those of the hidden states and the layer.
_PullBack: TypeAlias = Callable[[jax.Array], Any]
# The head and its bias.
_Layer: TypeAlias = tuple[jax.Array, jax.Array | None]


def from_logits(logits: jax.Array, targets: jax.Array, finish: Finish) -> jax.Array:
    """The negative log-probability of each target."""
    logits = _finished(finish, logits.astype(_wide(logits)))
    chosen = jnp.take_along_axis(logits, targets[..., None], axis=-1, mode="clip")[..., 0]
    return jax.nn.logsumexp(logits, axis=-1) - chosen


def from_hidden(
    hidden: jax.Array,
    head: jax.Array,
    bias: jax.Array | None,
    targets: jax.Array,
    finish: Finish,
    counted: jax.Array | None = None,
) -> jax.Array:
    """`from_logits(hidden @ head.T + bias, targets)`, without holding all the logits.

    The caller must put zeros in place of the losses of the tokens that are not `counted`.
    """
    if len(head) <= _WIDEST_BLOCK or targets.size * len(head) <= _FEW_LOGITS:
        return _at_once(finish, targets, hidden, (head, bias))
    finish = functools.partial(_finished, finish)
    losses: jax.Array = _blockwise(finish, hidden, (head, bias), targets, counted)
    return losses


def _finished(finish: Finish, logits: jax.Array) -> jax.Array:
    """A model in a low precision rounds its logits, but their sums must not be rounded too."""
    return finish(logits).astype(logits.dtype)


def _at_once(finish: Finish, targets: jax.Array, hidden: jax.Array, layer: _Layer) -> jax.Array:
    return from_logits(_project(hidden, *layer), targets, finish)


def _dealt(layer: _Layer) -> _Layer:
    """The head as `[width, blocks, hidden]`, and its bias as `[width, blocks]`."""
    vocabulary = len(layer[0])
    count = _block_count(vocabulary)

    def dealt(rows: jax.Array) -> jax.Array:
        # Block i holds the ids i, i + count, ..., so that it takes an equal part of every shard.
        padding = [(0, -vocabulary % count)] + [(0, 0)] * (rows.ndim - 1)
        return jnp.pad(rows, padding).reshape(-1, count, *rows.shape[1:])

    blocks: _Layer = jax.tree.map(dealt, layer)
    return blocks


def _block_count(vocabulary: int) -> int:
    """A divisor if there is one, since padding copies the head; best one that leaves it even."""
    fewest = -(-vocabulary // _WIDEST_BLOCK)
    divisors = [n for n in range(fewest, vocabulary // _NARROWEST_BLOCK + 1) if vocabulary % n == 0]
    return min(divisors, key=lambda n: (n & -n, n), default=fewest)


def _wide(array: jax.Array) -> jnp.dtype:
    return jnp.promote_types(array.dtype, jnp.float32)


def _project(hidden: jax.Array, head: jax.Array, bias: jax.Array | None) -> jax.Array:
    logits = jnp.einsum("...d,vd->...v", hidden, head, preferred_element_type=_wide(hidden))
    return logits if bias is None else logits + bias.astype(logits.dtype)


def _block(blocks: _Layer, number: jax.Array) -> tuple[_Layer, jax.Array]:
    """One block's rows of the head and bias, and the ids that they stand for."""
    width, count = blocks[0].shape[:2]
    rows = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, number, 1, keepdims=False), blocks)
    return rows, jnp.arange(width) * count + number


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _blockwise(
    finish: Finish, hidden: jax.Array, layer: _Layer, targets: jax.Array, counted: jax.Array | None
) -> jax.Array:
    sweep = functools.partial(_sweep, finish, layer)
    losses: jax.Array = on_counted(sweep, counted, hidden, targets)[0][0]
    return losses


def _sweep(
    finish: Finish, layer: _Layer, hidden: jax.Array, targets: jax.Array, with_slope: bool = False
) -> tuple[tuple[jax.Array, jax.Array], None]:
    """Each token's loss, and either its log-normaliser or the other ids' part of its gradient.

    The target is left out of that part. For a token that is predicted well its two terms nearly
    cancel, and what remains would be mostly the rounding of a low-precision product.
    """
    vocabulary, blocks = len(layer[0]), _dealt(layer)

    def add_block(carry: tuple[jax.Array, ...], number: jax.Array) -> tuple[Any, None]:
        peak, total, chosen, slope = carry
        rows, ids = _block(blocks, number)
        logits, pull_back = jax.vjp(lambda x: finish(_project(x, *rows)), hidden)
        logits = jnp.where(ids < vocabulary, logits, -jnp.inf)
        higher = jnp.maximum(peak, logits.max(-1))
        rescale, shares = jnp.exp(peak - higher), jnp.exp(logits - higher[..., None])
        is_target = ids == targets[..., None]
        chosen += jnp.where(is_target, logits, 0).sum(-1)
        if with_slope:
            slope = slope * rescale[..., None] + pull_back(jnp.where(is_target, 0, shares))[0]
        return (higher, total * rescale + shares.sum(-1), chosen, slope), None

    zeros = jnp.zeros_like(targets, _wide(hidden))
    start = (zeros + np.finfo(np.float32).min, zeros, zeros, jnp.zeros_like(hidden, zeros.dtype))
    (peak, total, chosen, slope), _ = lax.scan(add_block, start, jnp.arange(blocks[0].shape[1]))
    normaliser = peak + jnp.log(total)
    return (normaliser - chosen, slope / total[..., None] if with_slope else normaliser), None


def _forward(finish: Finish, *given: Any) -> tuple[jax.Array, _PullBack]:
    hidden, layer, targets, counted = custom_vjp_primal_tree_values(given)
    sweep = functools.partial(_sweep, finish, layer)
    if not any(part.perturbed for part in given[1] if part is not None):
        # With a frozen head, one sweep gives the gradient too, so no logit is computed twice.
        with_slope = functools.partial(sweep, with_slope=True)
        (losses, slope), _ = on_counted(with_slope, counted, hidden, targets)
        slope += jnp.expm1(-losses)[..., None] * _target_slope(finish, layer, hidden, targets)
        return losses, Partial(functools.partial(_scaled, hidden.dtype), slope)
    if targets.size * len(layer[0]) <= min(layer[0].size, 8 * _FEW_LOGITS):
        losses, pull_back = jax.vjp(functools.partial(_at_once, finish, targets), hidden, layer)
        return losses, pull_back
    (losses, normaliser), _ = on_counted(sweep, counted, hidden, targets)
    again = Partial(functools.partial(_sweep_back, finish), layer)
    return losses, Partial(on_counted, again, counted, hidden, targets, normaliser)


def _backward(finish: Finish, pull_back: _PullBack, cotangent: jax.Array) -> tuple[Any, ...]:
    is_zero = isinstance(cotangent, SymbolicZero)
    return *((None, None) if is_zero else pull_back(cotangent)), None, None


def _target_slope(
    finish: Finish, layer: _Layer, hidden: jax.Array, targets: jax.Array
) -> jax.Array:
    """The gradient of each target's logit."""
    rows = jax.tree.map(lambda x: x[jnp.clip(targets, 0, len(x) - 1)], layer)

    def chosen(x: jax.Array) -> jax.Array:
        logits = jnp.einsum("...d,...d->...", x, rows[0], preferred_element_type=_wide(x))
        return finish(logits if rows[1] is None else logits + rows[1].astype(logits.dtype)).sum()

    slope: jax.Array = jax.grad(chosen)(hidden)
    return slope


def _scaled(dtype: jnp.dtype, slope: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, None]:
    return (slope * cotangent[..., None]).astype(dtype), None


def _sweep_back(
    finish: Finish,
    layer: _Layer,
    hidden: jax.Array,
    targets: jax.Array,
    normaliser: jax.Array,
    cotangent: jax.Array,
) -> tuple[jax.Array, _Layer]:
    """The gradients of `hidden` and `layer`, from logits that are computed again."""
    vocabulary, (blocks, undealt) = len(layer[0]), jax.vjp(_dealt, layer)

    def add_block(
        carry: tuple[jax.Array, _Layer], number: jax.Array
    ) -> tuple[tuple[jax.Array, _Layer], None]:
        hidden_grad, block_grads = carry
        rows, ids = _block(blocks, number)
        logits, pull_back = jax.vjp(lambda x, r: finish(_project(x, *r)), hidden, rows)
        chances = jnp.where(ids < vocabulary, jnp.exp(logits - normaliser[..., None]), 0)
        to_hidden, to_rows = pull_back(
            (chances - (ids == targets[..., None])) * cotangent[..., None]
        )
        block_grads = jax.tree.map(
            lambda whole, part: lax.dynamic_update_index_in_dim(whole, part, number, 1),
            block_grads,
            to_rows,
        )
        return (hidden_grad + to_hidden, block_grads), None

    start = (jnp.zeros_like(hidden, _wide(hidden)), jax.tree.map(jnp.zeros_like, blocks))
    (hidden_grad, block_grads), _ = lax.scan(add_block, start, jnp.arange(blocks[0].shape[1]))
    return hidden_grad.astype(hidden.dtype), undealt(block_grads)[0]


_blockwise.defvjp(_forward, _backward, symbolic_zeros=True)
