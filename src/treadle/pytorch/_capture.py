"""From a call of a module, through `torch.export`, to a `Graph`."""

import collections
import dataclasses
import functools
import operator
import traceback
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from treadle._core.errors import TreadleError
from treadle.pytorch._attention import simplify_attention
from treadle.pytorch._decompose import decompose
from treadle.pytorch._free_sizes import FreeSizes
from treadle.pytorch._graph import Graph, Node, Value, describe, fits_int32
from treadle.pytorch._operations import TABLE, TensorType, find
from treadle.pytorch._outputs import Outputs
from treadle.pytorch._tensors import numpy_dtype, to_numpy, torch_dtype
from treadle.pytorch._watch import DependsOnData, watch

_PLACEMENT = {"device", "generator", "layout", "memory_format", "non_blocking", "pin_memory"}
_NO_GRAD, _NO_AUTOCAST = "treadle_no_grad", "treadle_no_autocast"
_FIXED_SHAPES = (
    "A compiled step needs the same operations and shapes for every batch. Use torch.where or a "
    "mask, or a setting that avoids this code, such as layerdrop=0."
)


@dataclasses.dataclass(frozen=True)
class Call:
    """What a graph depends on: the method that is called, and its arguments without their values.

    Attributes:
        target: The attributes that lead from the module to what is called, joined by dots.
        leaves: A `TensorType` for each array, and every other argument with its type.
    """

    target: str
    structure: Any
    leaves: tuple[Any, ...]

    @classmethod
    def of(cls, target: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Self, Any]:
        """The call, and the arrays among its arguments."""
        leaves, structure = jax.tree.flatten((args, kwargs))
        leaves = [to_numpy(x) if isinstance(x, torch.Tensor) else x for x in leaves]
        arrays = [x for x in leaves if isinstance(x, jax.Array | np.ndarray)]
        for x in arrays:
            is_narrowed = jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype
            if is_narrowed and isinstance(x, np.ndarray) and not fits_int32(x):
                raise TreadleError("An input holds integers beyond 32 bits. Set JAX_ENABLE_X64=1.")
        return cls(target, structure, tuple(map(_without_values, leaves))), arrays


@dataclasses.dataclass(frozen=True)
class Captured:
    """A graph, and what the call returns, with each tensor replaced by its place in the outputs."""

    graph: Graph
    returned: Any

    def result(self, outputs: Sequence[jax.Array | Value]) -> Any:
        """What the call returns, given the graph's outputs."""
        return jax.tree.map(lambda x: outputs[x.at] if isinstance(x, _Slot) else x, self.returned)


@dataclasses.dataclass(frozen=True)
class _Slot:
    at: int


def _without_values(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array | np.ndarray):
        # JAX's ids and labels are int32, and PyTorch's operations want them as int64.
        is_id = jnp.issubdtype(leaf.dtype, jnp.integer) and leaf.dtype.itemsize > 1
        dtype = np.int64 if is_id else jax.dtypes.canonicalize_dtype(leaf.dtype)
        return TensorType(leaf.shape, np.dtype(dtype))
    if type(leaf).__hash__ is None:
        raise TreadleError(
            f"The model was called with a {type(leaf).__name__}. Pass arrays, numbers and "
            "strings, alone or in tuples, lists and dicts."
        )
    return type(leaf), leaf


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """Takes and returns flat lists of tensors, so that export meets no class of the module's."""

    def __init__(self, module: torch.nn.Module, call: Call, notes: dict[str, Any]) -> None:
        super().__init__()
        self.module, self.call = module, call
        self.note = notes.update  # Export undoes changes to a module's attributes.

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        given = iter(tensors)
        leaves = [next(given) if isinstance(x, TensorType) else x[1] for x in self.call.leaves]
        args, kwargs = self.call.structure.unflatten(leaves)
        target = operator.attrgetter(f"module.{self.call.target}".rstrip("."))(self)
        cautions: list[str] = []
        outputs: list[torch.Tensor] = []
        buffers = dict(self.module.named_buffers())
        with watch(cautions):
            returned = target(*args, **kwargs)
        self.note(returned=_take_tensors(returned, outputs), cautions=cautions)
        outputs = [output.clone() for output in outputs]
        self._record_assignments(buffers)
        return outputs

    def _record_assignments(self, before: Mapping[str, torch.Tensor]) -> None:
        """Turns `self.buffer = new` into a change in place, which is all that export keeps."""
        after, saved = dict(self.module.named_buffers()), self.module.state_dict().keys()
        assigned = {
            n: after[n].detach().clone() for n in before if after.get(n, before[n]) is not before[n]
        }
        for name, new in assigned.items():
            if new.shape == before[name].shape:
                before[name].copy_(new)
            elif name in saved:  # Any other is a cache, which each call makes again.
                raise TreadleError(
                    f"The module's forward changes the shape of the buffer {name}. Give it its "
                    "final shape before from_torch."
                )


def _take_tensors(value: Any, tensors: list[torch.Tensor]) -> Any:
    take = functools.partial(_take_tensors, tensors=tensors)
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return _Slot(len(tensors) - 1)
    if dataclasses.is_dataclass(value):
        return Outputs({f.name: take(getattr(value, f.name)) for f in dataclasses.fields(value)})
    if isinstance(value, Mapping):
        return {key: take(item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(take, value))
    if isinstance(value, tuple) and (names := getattr(value, "__match_args__", None)):
        # What torch.max and its like return can hold only tensors.
        return collections.namedtuple("Result", names)(*map(take, value))
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(take, value))
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        raise TreadleError("The module returns the result of .item(). Return the tensor itself.")
    raise TreadleError(
        f"The module returns a value of type {type(value).__name__}, which cannot hold JAX "
        "arrays. Return tensors in tuples, lists, dicts or dataclasses. For a cache, pass "
        "use_cache=False."
    )


def capture(module: torch.nn.Module, call: Call, names: Mapping[str, str]) -> Captured:
    """Exports `call` of `module`, which is used up. `names` resolves tied weights."""
    for part in module.modules():
        # A cache of keys and values serves only generation, which stays with transformers.
        if getattr(getattr(part, "config", None), "use_cache", False):
            part.config.use_cache = False
    notes: dict[str, Any] = {}
    types = [leaf for leaf in call.leaves if isinstance(leaf, TensorType)]
    sizes = FreeSizes([x.shape for x in types])
    inputs = tuple(
        torch.empty(shape, dtype=torch_dtype(x.dtype), device="cpu")
        for x, shape in zip(types, sizes.examples, strict=True)
    )
    with warnings.catch_warnings(), torch.inference_mode(False), torch.enable_grad():
        warnings.filterwarnings("ignore", module=r"torch\.|copyreg|contextlib")
        try:
            exported = torch.export.export(
                _Flat(module, call, notes), inputs, dynamic_shapes=sizes.dynamic, strict=False
            )
            _inline_regions(exported.graph_module)
            program = decompose(exported)
        except TreadleError:
            raise
        except Exception as error:
            raise TreadleError(_explain(error, module, types)) from error
    sizes.match(program)
    simplify_attention(program.graph)
    graph = _Translation(program, names, sizes).graph()
    if any(x.dtype == torch.float64 for x in _tensors_in(program)) and not jax.enable_x64.value:
        notes["cautions"].append(
            "The module computes in float64, which becomes float32 unless JAX_ENABLE_X64=1 is set."
        )
    for caution in dict.fromkeys(notes["cautions"]):
        warnings.warn(caution, stacklevel=5)
    return Captured(graph, notes["returned"])


def _inline_regions(module: torch.fx.GraphModule, marks: Mapping[str, bool] = {}) -> None:
    """Marks each operation under `no_grad` or a disabled autocast. Decomposing keeps only marks."""
    graph, regions = module.graph, torch.ops.higher_order
    for node in list(graph.nodes):
        node.meta["custom"] = {**marks, **node.meta.get("custom", {})}
        if node.target is regions.wrap_with_set_grad_enabled:
            mark, (body, *operands) = {_NO_GRAD: not node.args[0]}, node.args[1:]
        elif node.target is regions.wrap_with_autocast and not node.args[2]:
            mark, (body, *operands) = {_NO_AUTOCAST: True}, node.args[4:]
        else:
            continue
        inner = module.get_submodule(body.target)
        _inline_regions(inner, {**marks, **mark})
        if any(other.op == "get_attr" for other in inner.graph.nodes):
            node.meta["custom"].update(mark)
            continue
        given = dict(zip(inner.graph.find_nodes(op="placeholder"), operands, strict=True))
        with graph.inserting_before(node):
            results = graph.graph_copy(inner.graph, given)
        for user in list(node.users):
            user.replace_all_uses_with(results[user.args[1]])
            graph.erase_node(user)
        graph.erase_node(node)
        graph.erase_node(body)
    module.recompile()


def _explain(error: Exception, module: torch.nn.Module, types: Sequence[TensorType]) -> str:
    names = {id(part): name for name, part in module.named_modules()}
    where, line = "", ""
    for frame, number in traceback.walk_tb(error.__traceback__):
        if (name := names.get(id(frame.f_locals.get("self")))) is not None:
            where = name
            if "torch/nn/modules/module" not in Path(frame.f_code.co_filename).as_posix():
                line = f" ({Path(frame.f_code.co_filename).name}, line {number})"
    if isinstance(error, DependsOnData | GuardOnDataDependentSymNode):
        return f"Control flow depends on data in {describe(where)}{line}. {_FIXED_SHAPES}"
    shapes = ", ".join(f"{x.dtype}{list(x.shape)}" for x in types)
    reason = str(error).strip().partition("\n")[0][:300]
    return (
        f"PyTorch could not export {describe(where)}{line} for the inputs {shapes}: "
        f"{type(error).__name__}: {reason}"
    )


def _tensors_in(program: torch.export.ExportedProgram) -> list[torch.Tensor]:
    values = (node.meta.get("val") for node in program.graph.nodes if node.users)
    return [value for value in values if isinstance(value, torch.Tensor)]


class _Translation:
    """Reads a decomposed program into plain data."""

    def __init__(
        self, program: torch.export.ExportedProgram, names: Mapping[str, str], sizes: FreeSizes
    ) -> None:
        self._program, self._sizes = program, sizes
        self._names = {f"module.{name}": kept for name, kept in names.items()}

    def graph(self) -> Graph:
        signature, nodes = self._program.graph_signature, list(self._program.graph.nodes)
        outputs, updates, needed = [], {}, set()
        for spec, node in zip(signature.output_specs, nodes[-1].args[0], strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                outputs.append(self._argument(node))
            elif spec.kind is OutputKind.BUFFER_MUTATION and spec.target in self._names:
                updates[self._names[spec.target]] = self._argument(node)
            elif spec.kind is OutputKind.USER_INPUT_MUTATION:
                continue
            else:
                raise TreadleError(
                    f"The module's forward changes {str(spec.target).removeprefix('module.')}, "
                    "which is not a buffer. Make it one with register_buffer."
                )
            needed.add(node)
        # Assertions are left out here, since no output needs them.
        for node in reversed(nodes):
            if node in needed:
                needed.update(node.all_input_nodes)
        given = list(zip(signature.input_specs, nodes, strict=False))
        used = [(spec, node) for spec, node in given if node in needed]
        inputs = [node for spec, node in given if spec.kind is InputKind.USER_INPUT]
        calls = [node for node in nodes if node in needed and node.op == "call_function"]
        calls = [node for node in calls if self._size(node) is None]
        sources = (*inputs, *(node for _, node in used))
        return Graph(
            nodes=tuple(self._node(n) for n in calls if n.target is not operator.getitem),
            types={node.name: self._type(node.meta["val"]) for node in sources},
            inputs=tuple(node.name for node in inputs),
            weights={n.name: self._names[s.target] for s, n in used if s.target in self._names},
            constants={
                node.name: to_numpy(self._program.constants[spec.target])
                for spec, node in used
                if spec.kind is not InputKind.USER_INPUT and spec.target not in self._names
            },
            outputs=tuple(outputs),
            updates=updates,
        )

    def _node(self, node: torch.fx.Node) -> Node:
        stack = list(node.meta.get("nn_module_stack", {}).values())
        module = stack[-1][0].removeprefix("module").lstrip(".") if stack else ""
        target, value = str(node.target), node.meta.get("val")
        parts = value if isinstance(value, tuple | list) else [value]
        is_number = not all(isinstance(part, torch.Tensor) for part in parts)
        if is_number or any(self._sizes.read(n) is None for x in parts for n in x.shape):
            what = "A Python number" if is_number else "A shape"
            raise TreadleError(
                f"{what} depends on data in {describe(module)}, through {target}. {_FIXED_SHAPES}"
            )
        if "." not in target:  # Such as torch.cond and torch.while_loop.
            raise TreadleError(
                f"{target}, in {describe(module)}, is not supported. {_FIXED_SHAPES}"
            )
        if (entry := find(target)) is None:
            raise TreadleError(
                f"The operation {target}, in {describe(module)}, is not supported. Add it by "
                f'writing it in JAX under @treadle.pytorch.register("{target}").'
            )
        kwargs = {name: x for name, x in node.kwargs.items() if name not in _PLACEMENT}
        if "stored" in TABLE[entry].keywords:
            source = node.args[0].meta["val"]
            kwargs["stored"] = source.stride(), source.storage_offset()
        marks = node.meta.get("custom", {})
        return Node(
            name=node.name,
            target=target,
            operation=TABLE[entry],
            args=tuple(map(self._argument, node.args)),
            kwargs={name: self._argument(x) for name, x in kwargs.items()},
            result=tuple(map(self._type, parts)) if parts is value else self._type(value),
            module=module,
            elementwise=torch.Tag.pointwise in getattr(node.target, "tags", ()),
            differentiable=not marks.get(_NO_GRAD, False),
            full_precision=marks.get(_NO_AUTOCAST, False),
        )

    def _argument(self, x: Any) -> Any:
        if isinstance(x, torch.fx.Node):
            if (size := self._size(x)) is not None:
                return size
            is_part = x.target is operator.getitem
            return Value(x.args[0].name, x.args[1]) if is_part else Value(x.name)
        if isinstance(x, tuple | list):
            return tuple(map(self._argument, x))
        return numpy_dtype(x) if isinstance(x, torch.dtype) else x

    def _size(self, node: torch.fx.Node) -> Any:
        """The value of a node that only computes with the inputs' sizes, or else None."""
        value = node.meta.get("val")
        return self._sizes.read(value) if isinstance(value, torch.SymInt) else None

    def _type(self, tensor: torch.Tensor) -> TensorType:
        return TensorType(tuple(map(self._sizes.read, tensor.shape)), numpy_dtype(tensor.dtype))
