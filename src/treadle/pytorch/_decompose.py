"""From the operations that a module calls to those of the table.

PyTorch decomposes by tracing the whole graph again, which takes longer than exporting it. Most
transformers change nothing in place, and need only a few operations under other names.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch.fx import Node

from treadle.pytorch._operations import TABLE, find

aten = torch.ops.aten
_WRITES = {torch.Tag.inplace, torch.Tag.inplace_view, torch.Tag.out}
# Takes a node and its arguments. Returns an operation and its arguments, or None for its input.
_Renaming: TypeAlias = Callable[..., tuple[Any, ...] | None]


def decompose(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """`program`, which is used up, with no change in place and no composite operation."""
    table = _decompositions(frozenset(TABLE))
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    renamed = list(filter(_can_be_renamed, calls))
    if not all(_is_final(node, table) for node in set(calls).difference(renamed)):
        return program.run_decompositions(dict(table))
    for node in renamed:
        _rename(node)
    return program


@functools.lru_cache(maxsize=1)
def _decompositions(kept_whole: frozenset[str]) -> Mapping[Any, Any]:
    table = torch.export.default_decompositions().materialize()
    return {
        operation: rule for operation, rule in table.items() if str(operation) not in kept_whole
    }


def _can_be_renamed(node: Node) -> bool:
    is_one_image = node.target is aten.conv2d.default and len(_shape(node)) == 3
    return node.target in _RENAMINGS and str(node.target) not in TABLE and not is_one_image


def _is_final(node: Node, decompositions: Mapping[Any, Any]) -> bool:
    """Whether decomposing would leave `node` as it is, and it changes none of its arguments."""
    name = str(node.target)
    if node.target is operator.getitem or name == "aten._assert_tensor_metadata.default":
        return True
    if not name.startswith("aten.") or _WRITES.intersection(node.target.tags):
        return False
    return bool(find(name)) and node.target not in decompositions


def _rename(node: Node) -> None:
    call = _RENAMINGS[node.target](node, *node.args, **node.kwargs)
    if call is None:
        node.replace_all_uses_with(node.args[0])
        return
    node.target, node.args, node.kwargs = call[0], call[1:], {}
    if node.target is aten.native_dropout.default:  # It also returns which elements it kept.
        with node.graph.inserting_after(node):
            first = node.graph.call_function(operator.getitem, (node, 0))
        node.replace_all_uses_with(first, lambda user: user is not first, propagate_meta=True)
        node.meta["val"] = node.meta["val"], torch.empty(_shape(first), dtype=bool, device="meta")


def _shape(node: Node) -> list[int]:
    return list(node.meta["val"].shape)


def _copy(node: Node, x: Node, *options: Any, copy: bool = False, **_: Any) -> Any:
    """PyTorch hands back the tensor itself if nothing changes, gradient and all."""
    before, after = x.meta["val"], node.meta["val"]
    is_same = before.dtype == after.dtype and before.stride() == after.stride()
    flags = [option for option in options if isinstance(option, bool)]  # non_blocking, copy
    is_forced = copy or any(flags[1:])
    return None if is_same and not is_forced else (aten._to_copy.default, x)


def _view(node: Node, x: Node, *_: Any) -> Any:
    is_same = node.target is aten.flatten.using_ints and _shape(node) == _shape(x)
    return None if is_same else (aten.view.default, x, _shape(node))


def _transpose(node: Node, x: Node, first: int, second: int) -> Any:
    order = list(range(len(_shape(x))))
    if order:
        order[first], order[second] = order[second], order[first]
    return aten.permute.default, x, order


def _split(node: Node, x: Node, _: int, dim: int = 0) -> Any:
    return aten.split_with_sizes.default, x, [part.shape[dim] for part in node.meta["val"]], dim


def _dropout(node: Node, x: Node, p: float, train: bool) -> Any:
    return (aten.native_dropout.default, x, p, True) if train and p else None


def _convolution(
    node: Node,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = (1,),
    padding: Any = (0,),
    dilation: Any = (1,),
    groups: int = 1,
) -> Any:
    return aten.convolution.default, x, weight, bias, stride, padding, dilation, False, (0,), groups


_RENAMINGS: dict[Any, _Renaming] = {
    **dict.fromkeys((aten.reshape.default, aten.flatten.using_ints, aten.unflatten.int), _view),
    **dict.fromkeys((aten.to.dtype, aten.to.device, aten.to.dtype_layout), _copy),
    **dict.fromkeys((aten.type_as.default, aten.contiguous.default), _copy),
    **dict.fromkeys((aten.split.Tensor, aten.chunk.default), _split),
    aten.transpose.int: _transpose,
    aten.dropout.default: _dropout,
    aten.conv2d.default: _convolution,
    aten.__and__.Tensor: lambda node, x, other: (aten.bitwise_and.Tensor, x, other),
    aten.arange.default: lambda node, end, **_: (aten.arange.start_step, 0, end),
    aten.new_ones.default: lambda node, *_, **__: (aten.full.default, _shape(node), 1),
}
