"""What is known of attention before any input is.

Under export, transformers spells out every mask, even one that is causal or hides nothing, and
repeats the keys for each head that shares them. Attention is faster if it is told so.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node

aten = torch.ops.aten
_SAME_VALUES = (aten.alias.default, aten.clone.default, aten.expand.default)
_ATTENTION = aten.scaled_dot_product_attention.default
_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("query", "key", "value", "attn_mask")),
    "dropout_p": 0.0,
    "is_causal": False,
}


def simplify_attention(graph: torch.fx.Graph) -> None:
    """Sets `is_causal` and `enable_gqa` where they hold, and drops the masks that say no more."""
    facts = functools.cache(functools.partial(_facts, _constants(graph)))
    for node in graph.find_nodes(op="call_function", target=_ATTENTION):
        given = _DEFAULTS | dict(zip(_DEFAULTS, node.args, strict=False)) | node.kwargs
        mask = given["attn_mask"]
        lengths = [given[name].meta["val"].shape[-2] for name in ("query", "key")]
        is_plain = mask is not None and mask.meta["val"].dtype == torch.bool
        if is_plain and not given["is_causal"] and all(isinstance(n, int) for n in lengths):
            given["is_causal"], is_needed = facts(mask, *lengths)
            given["attn_mask"] = mask if is_needed else None
        key, value = (_before_repeating(given[name]) for name in ("key", "value"))
        heads = {str(given[name].meta["val"].shape[-3:-2]) for name in ("query", "key", "value")}
        if key and value and len(heads) == 1:
            given |= {"key": key, "value": value, "enable_gqa": True}
        node.args, node.kwargs = tuple(map(given.pop, _DEFAULTS)), given


def _before_repeating(heads: Node) -> Node | None:
    """`x`, if `heads` is `x[:, :, None].expand(...)` with the new axis merged into the heads."""
    chain = [heads]
    for target in (aten.view.default, aten.expand.default, aten.unsqueeze.default):
        if chain[-1].target is not target:
            return None
        source = chain[-1].args[0]
        chain.append(source.args[0] if source.target is aten.clone.default else source)
    # Names, since comparing a symbolic size would fix it.
    merged, wide, narrow, own = ([str(n) for n in x.meta["val"].shape] for x in chain)
    if len(own) != 4 or not narrow == [*own[:2], "1", *own[2:]] == [*wide[:2], "1", *wide[3:]]:
        return None
    return chain[-1] if merged[:1] + merged[2:] == own[:1] + own[2:] else None


def _facts(
    constant: Callable[[Node], Any], mask: Node, queries: int, keys: int
) -> tuple[bool, bool]:
    """Whether the mask hides every later key, and whether it may hide any other."""
    parts = [constant(part) for part in _conditions(mask)]
    earlier = torch.ones(queries, keys, dtype=torch.bool, device="cpu").tril_()
    is_causal = keys > 1 and any(p is not None and not (p & ~earlier).any() for p in parts)
    allowed = (
        part is not None and (part | ~earlier if is_causal else part).all() for part in parts
    )
    return is_causal, not all(allowed)


def _conditions(mask: Node) -> Iterator[Node]:
    """Masks that all hold exactly where `mask` does."""
    if mask.target is aten.bitwise_and.Tensor or mask.target in _SAME_VALUES:
        for part in mask.all_input_nodes:
            yield from _conditions(part)
    else:
        yield mask


def _constants(graph: torch.fx.Graph) -> Callable[[Node], Any]:
    """A function for a node's value, or None if an input, a weight or chance has a part in it."""
    fixed: set[Node] = set()
    for node in graph.nodes:
        name = str(node.target)
        is_certain = (
            node.op == "call_function"
            and name.startswith("aten.")
            and "empty" not in name
            and torch.Tag.nondeterministic_seeded not in node.target.tags
        )
        if is_certain and fixed.issuperset(node.all_input_nodes):
            fixed.add(node)

    @functools.cache
    def value(node: Node) -> Any:
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), value)
        with torch.device("cpu"):
            return node.target(*args, **kwargs).to(node.meta["val"].dtype)

    return lambda node: value(node) if node in fixed else None
