"""Causal language models from transformers: packed rows, and the head apart from the rest."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from treadle._core.errors import TreadleError
from treadle.pytorch._graph import Graph, Node, Value, apply, is_attention
from treadle.pytorch._model import TorchModel

_COPIES = ("aten.alias.default", "aten.clone.default", "aten._to_copy.default")
# Operations that carry one position's values to the next without attention.
_ALONG_THE_ROW = ("conv", "cumsum", "cumprod", "lstm", "gru", "rnn", "roll", "pool")


@dataclasses.dataclass(frozen=True)
class Features:
    """A language model's logits before they are made: `finish(hidden @ weight.T + bias)`.

    Attributes:
        hidden: The final hidden states, of shape `(rows, length, width)`.
        weight: The output matrix, of shape `(vocabulary, width)`.
        bias: The output bias, if there is one.
        finish: The model's scaling or soft cap of its logits. It works element by element, so it
            can be given any part of them.

    >>> import jax.numpy as jnp
    >>> from treadle.pytorch import Features
    >>> Features(jnp.ones((1, 4, 8)), jnp.ones((100, 8)), None, lambda x: x / 2).logits().shape
    (1, 4, 100)
    """

    hidden: jax.Array
    weight: jax.Array
    bias: jax.Array | None
    finish: Callable[[jax.Array], jax.Array]

    def logits(self) -> jax.Array:
        """All the logits at once."""
        product = jax.lax.dot_general(self.hidden, self.weight, (((2,), (1,)), ((), ())))
        return self.finish(product if self.bias is None else product + self.bias)


class LanguageModel:
    """Runs an imported causal language model on rows of tokens, packed or not.

    With `segments`, tokens attend only within their own segment, in every layer, whatever its
    window. A model that could still carry one document into the next is refused.

    >>> import numpy as np, transformers, treadle
    >>> from treadle.pytorch import LanguageModel
    >>> config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1)
    >>> lm = LanguageModel(treadle.from_torch(transformers.GPT2LMHeadModel(config)))
    >>> lm.context_length, lm.vocabulary_size
    (1024, 50257)
    """

    def __init__(self, model: TorchModel) -> None:
        module = model.architecture.module if isinstance(model, TorchModel) else model
        head = getattr(module, "get_output_embeddings", lambda: None)()
        if head is None or module.config.is_encoder_decoder or _looks_ahead(module):
            raise TreadleError(
                f"{type(module).__name__} is not an imported causal language model. Load one with "
                'treadle.from_torch(name, head="causal-lm").'
            )
        self._model, self._module, self._head = model, module, head
        self._config = module.config.get_text_config()

    @property
    def vocabulary_size(self) -> int:
        """How many tokens it can read and predict."""
        return min(len(self._module.get_input_embeddings().weight), len(self._head.weight))

    @property
    def context_length(self) -> int | None:
        """The longest row that it was made for, or None if its configuration sets no limit."""
        names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
        lengths = (getattr(self._config, name, None) for name in names)
        return next((length for length in lengths if length and length > 0), None)

    def logits(
        self,
        tokens: jax.Array,
        segments: jax.Array | None = None,
        positions: jax.Array | None = None,
    ) -> jax.Array:
        """The logits, of shape `(rows, length, vocabulary)`."""
        graph, inputs, logits = self._capture(tokens, segments, positions)
        return self._model.run_graph(graph.ending_at([logits]), inputs, segments)[0]

    def features(
        self,
        tokens: jax.Array,
        segments: jax.Array | None = None,
        positions: jax.Array | None = None,
    ) -> Features | None:
        """What the logits are made from, or None if the head is more than one linear layer."""
        graph, inputs, value = self._capture(tokens, segments, positions)
        makers = {node.name: node for node in graph.nodes}
        after: list[Node] = []
        while (node := makers[value.name]).target != "aten.linear.default":
            is_whole_slice = "slice" in node.target and self._keeps_shape(node, makers)
            if not (node.elementwise or node.target in _COPIES or is_whole_slice):
                return None
            if len(set(node.inputs)) != 1:
                return None
            after += [] if is_whole_slice else [node]
            value = node.inputs[0]
        parts = self._model.run_graph(graph.ending_at(node.inputs), inputs, segments)

        def finish(logits: jax.Array) -> jax.Array:
            for step in reversed(after):
                result = dataclasses.replace(step.results[0], shape=logits.shape)
                step = dataclasses.replace(step, result=result)
                logits = apply(step, {step.inputs[0].name: logits})
            return logits

        return Features(parts[0], parts[1], parts[2] if parts[2:] else None, finish)

    @staticmethod
    def _keeps_shape(node: Node, makers: dict[str, Node]) -> bool:
        return makers[node.inputs[0].name].result == node.result

    def _capture(
        self, tokens: jax.Array, segments: jax.Array | None, positions: jax.Array | None
    ) -> tuple[Graph, list[jax.Array], Value]:
        for name, given in (("tokens", tokens), ("segments", segments), ("positions", positions)):
            if given is not None and (given.ndim != 2 or given.shape != tokens.shape):
                raise TreadleError(
                    f"Expected tokens, segments and positions of one shape (rows, length), but "
                    f"{name} has the shape {given.shape} and tokens has {tokens.shape}."
                )
        length = tokens.shape[1]
        if self.context_length is not None and length > self.context_length:
            raise TreadleError(
                f"The rows have {length} tokens, but the context of "
                f"{type(self._module).__name__} is {self.context_length}. Make the rows shorter."
            )
        kwargs = {"input_ids": tokens, "return_dict": True}
        if segments is not None:
            self._require_positions(length)
            positions = _positions_in(segments) if positions is None else positions
            if "attention_mask" in inspect.signature(self._module.forward).parameters:
                # Given none, transformers masks by position, and nothing shows that to be causal.
                kwargs["attention_mask"] = jnp.ones_like(tokens)
        if positions is not None:
            kwargs["position_ids"] = positions
        captured, inputs = self._model.capture_call("", (), kwargs)
        if segments is not None:
            self._require_only_attention(captured.graph, length)
        return captured.graph, inputs, captured.result(captured.graph.outputs).logits

    def _require_positions(self, length: int) -> None:
        if "position_ids" not in inspect.signature(self._module.forward).parameters:
            self._refuse("it takes no position_ids")
        if any(hasattr(m, "create_position_ids_from_input_ids") for m in self._module.modules()):
            self._refuse("it does not count positions from 0")
        if (getattr(self._config, "attention_chunk_size", None) or length) < length:
            self._refuse("it attends in chunks that are fixed in the row")

    def _require_only_attention(self, graph: Graph, length: int) -> None:
        attentions = sum(is_attention(node, length) for node in graph.nodes)
        if attentions < getattr(self._config, "num_hidden_layers", 1):
            self._refuse("not all of its layers are attention that can be masked")
        for node in graph.nodes:
            is_float = jnp.issubdtype(node.results[0].dtype, jnp.floating)
            if is_float and any(word in node.target for word in _ALONG_THE_ROW):
                self._refuse(f"{node.module} mixes positions through {node.target}")

    def _refuse(self, reason: str) -> NoReturn:
        raise TreadleError(
            f"{type(self._module).__name__} cannot keep packed documents apart: {reason}. Give it "
            'rows without "segments" and "positions", each holding one document.'
        )


def _looks_ahead(module: Any) -> bool:
    said = [part.is_causal for part in module.modules() if hasattr(part, "is_causal")]
    return bool(said) and not any(said)


def _positions_in(segments: jax.Array) -> jax.Array:
    places = jnp.arange(segments.shape[1])
    starts = jnp.where(segments != jnp.roll(segments, 1, 1), places, 0)
    return places - jax.lax.cummax(starts, 1)
