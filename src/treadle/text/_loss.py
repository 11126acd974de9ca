"""The next-token loss, and the mask that keeps the documents of a row apart."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from treadle._core.errors import TreadleError
from treadle.step import Metric, Perplexity, Weighted
from treadle.text._cross_entropy import Finish, from_hidden, from_logits


def next_token_loss(
    outputs: ArrayLike,
    batch: Mapping[str, ArrayLike],
    head: ArrayLike | None = None,
    *,
    bias: ArrayLike | None = None,
    softcap: float | None = None,
) -> tuple[Weighted, dict[str, Metric]]:
    """The cross-entropy of each token given those before it, and the metric "perplexity".

    Return it from your loss. Given hidden states and the head, it works through the vocabulary in
    blocks, so its memory does not grow with tokens times vocabulary.

    Args:
        outputs: Hidden states `[rows, length, width]`, or logits if there is no `head`. Those at
            position t predict the token at t + 1, so the last position may be left out.
        batch: "tokens", and optionally "weights" (how much predicting each token counts), and
            "segments" or "mask". Padding and the first token of a segment never count. A token
            that does not count gets the loss 0.
        head: The output matrix as `[vocabulary, width]`, the layout of an embedding table.
        bias: Added to the logits.
        softcap: Squashes the logits to `softcap * tanh(logits / softcap)`.

    >>> import jax.numpy as jnp
    >>> from treadle import text
    >>> batch = {"tokens": jnp.array([[3, 1, 2]])}
    >>> losses, metrics = text.next_token_loss(jnp.zeros((1, 3, 8)), batch, jnp.ones((4, 8)))
    >>> print(jnp.exp(losses.values).round(2), losses.weights)
    [[4. 4.]] [[1. 1.]]
    """

    def finish(logits: jax.Array) -> jax.Array:
        return logits if softcap is None else softcap * jnp.tanh(logits / softcap)

    return score(outputs, batch, head, bias, finish)


def score(
    outputs: ArrayLike,
    batch: Mapping[str, ArrayLike],
    head: ArrayLike | None,
    bias: ArrayLike | None,
    finish: Finish,
) -> tuple[Weighted, dict[str, Metric]]:
    tokens, segments = tokens_and_segments(batch)
    outputs = jnp.asarray(outputs)
    rows, length = tokens.shape
    if outputs.ndim != 3 or outputs.shape[:2] not in ((rows, length), (rows, length - 1)):
        raise TreadleError(
            f"For tokens of shape {tokens.shape}, the model's outputs must have the shape "
            f"({rows}, {length}, n) or ({rows}, {length - 1}, n), got {outputs.shape}."
        )
    outputs, targets = outputs[:, : length - 1], tokens[:, 1:]
    continues = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] != 0)
    given = jnp.asarray(batch["weights"])[:, 1:] if "weights" in batch else 1
    weights = jnp.where(continues, given, 0)
    offset = None if bias is None else jnp.asarray(bias)
    if head is None:
        vocabulary = outputs.shape[-1]
        losses = from_logits(outputs if offset is None else outputs + offset, targets, finish)
    else:
        head = jnp.asarray(head)
        if head.ndim != 2 or head.shape[1] != outputs.shape[-1]:
            raise TreadleError(
                f"The head must have the shape (vocabulary, {outputs.shape[-1]}), got "
                f"{head.shape}. For the kernel of a linear layer, pass kernel.T."
            )
        vocabulary = len(head)
        counted = weights != 0 if "weights" in batch or "mask" in batch else None
        losses = from_hidden(outputs, head, offset, targets, finish, counted)

    losses, weights = jnp.where(weights != 0, losses, 0), weights.astype(losses.dtype)
    # JAX clamps an index that is out of range. A NaN stops the run, and the metric names the id.
    unknown = jnp.where((segments != 0) & ((tokens < 0) | (tokens >= vocabulary)), tokens, 0)
    unknown_id = jnp.where(unknown.min(1) < 0, unknown.min(1), unknown.max(1))
    losses = jnp.where(unknown_id[:, None] == 0, losses, jnp.nan)
    sums = (jnp.where(weights != 0, losses, 0) * weights).sum(1)
    perplexity = Perplexity(sums, weights.sum(1), unknown_id, jnp.asarray(vocabulary))
    return Weighted(losses, weights), {"perplexity": perplexity}


def attention_mask(segments: ArrayLike) -> jax.Array:
    """Which tokens each token may attend to: itself, and earlier ones of its own segment.

    The shape is `[rows, 1, length, length]`, as `jax.nn.dot_product_attention` and Flax take it.

    >>> from treadle import text
    >>> print(text.attention_mask([[1, 1, 2]])[0, 0].astype(int))
    [[1 0 0]
     [1 1 0]
     [0 0 1]]
    """
    segments = jnp.asarray(segments)
    return jnp.tril(segments[:, None, :, None] == segments[:, None, None, :])


def tokens_and_segments(batch: Mapping[str, ArrayLike]) -> tuple[jax.Array, jax.Array]:
    """A row without "segments" is one document, which "mask" may set apart from its padding."""
    if not isinstance(batch, Mapping) or "tokens" not in batch:
        found = list(batch) if isinstance(batch, Mapping) else type(batch).__name__
        raise TreadleError(
            f'The batch needs the field "tokens", but has {found}. Make its rows with '
            "text.pack(text.tokenize(source, tokenizer), length)."
        )
    tokens = jnp.asarray(batch["tokens"])
    if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise TreadleError(
            f'"tokens" must be whole numbers of shape (rows, length), got {tokens.dtype} of shape '
            f"{tokens.shape}. Make the rows with text.pack."
        )
    segments = batch.get("segments", batch.get("mask", jnp.ones_like(tokens)))
    return tokens.astype(jnp.int32), jnp.asarray(segments).astype(jnp.int32)
