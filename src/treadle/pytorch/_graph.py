"""An exported graph as plain data, and the interpreter that runs it in JAX. No PyTorch here."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from treadle._core.errors import TreadleError
from treadle._core.trees import Array
from treadle.pytorch._operations import Operation, TensorType

Arrays: TypeAlias = dict[str, jax.Array]

# From JAX 0.12, `inline=True` waits until the program is lowered.
_WHILE_TRACING: Any = vars(jax)["Inline"].JAX_EARLY if "Inline" in vars(jax) else True
_INT32 = np.iinfo(np.int32)
_GROWING = ("aten.mul", "aten.pow", "aten.prod", "aten.cumprod", "shift")
_SHRINKING = ("aten.remainder", "aten.fmod", "aten.clamp", "aten.arg")


@dataclasses.dataclass(frozen=True)
class Value:
    """Stands for an input, a weight, a constant or a node's result, or for one part of that."""

    name: str
    part: int | None = None


@dataclasses.dataclass(frozen=True)
class Node:
    """One operation.

    Attributes:
        target: PyTorch's name for it, such as `aten.add.Tensor`.
        module: The name of the module whose `forward` it is in.
        differentiable: False under `torch.no_grad()`.
        full_precision: True under `torch.autocast(enabled=False)`.
    """

    name: str
    target: str
    operation: Operation
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    result: TensorType | tuple[TensorType, ...]
    module: str
    elementwise: bool
    differentiable: bool
    full_precision: bool

    @property
    def inputs(self) -> list[Value]:
        """The values that it reads."""
        return [x for x in jax.tree.leaves((self.args, self.kwargs)) if isinstance(x, Value)]

    @property
    def results(self) -> tuple[TensorType, ...]:
        """The type of each result."""
        return self.result if isinstance(self.result, tuple) else (self.result,)


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """One call of a module, for fixed input shapes and modes.

    Attributes:
        types: The type of each input, weight and constant.
        weights: The module's name for each value that is a parameter or a buffer.
        updates: The new value of each buffer that the call changes.
    """

    nodes: tuple[Node, ...]
    types: Mapping[str, TensorType]
    inputs: tuple[str, ...]
    weights: Mapping[str, str]
    constants: Mapping[str, Array]
    outputs: tuple[Value, ...]
    updates: Mapping[str, Value]

    @functools.cached_property
    def run(self) -> Callable[..., tuple[list[jax.Array], Arrays]]:
        """`run(weights, inputs, key, segments)` gives the outputs and the changed buffers.

        Called alone it is compiled. Under a trace it is inlined, so rewrites see each product.
        """
        return jax.jit(self._evaluate, inline=_WHILE_TRACING)

    def ending_at(self, outputs: Sequence[Value]) -> "Graph":
        """The part of the graph that `outputs` and the buffers' updates need."""
        needed = {value.name for value in (*outputs, *self.updates.values())}
        for node in reversed(self.nodes):
            if node.name in needed:
                needed.update(value.name for value in node.inputs)
        return dataclasses.replace(
            self,
            nodes=tuple(node for node in self.nodes if node.name in needed),
            weights={value: name for value, name in self.weights.items() if value in needed},
            outputs=tuple(outputs),
        )

    @functools.cached_property
    def may_return_large_integers(self) -> bool:
        """Whether an int64 result comes from arithmetic that can take it beyond 32 bits."""
        large = {name for name, values in self.constants.items() if not fits_int32(values)}
        for node in self.nodes:
            if node.results[0].dtype != np.int64 or any(s in node.target for s in _SHRINKING):
                continue
            numbers = [x for x in node.args if isinstance(x, int) and "slice" not in node.target]
            if (
                any(word in node.target for word in _GROWING)
                or any(abs(number) > _INT32.max for number in numbers)
                or any(value.name in large for value in node.inputs)
            ):
                large.add(node.name)
        return any(value.name in large for value in (*self.outputs, *self.updates.values()))

    def _evaluate(
        self,
        weights: Arrays,
        inputs: Sequence[jax.Array],
        key: jax.Array,
        segments: jax.Array | None,
    ) -> tuple[list[jax.Array], Arrays]:
        given = {
            **self.constants,
            **dict(zip(self.inputs, inputs, strict=True)),
            **{value: weights[name] for value, name in self.weights.items()},
        }
        values: dict[str, Any] = {n: _cast(x, self.types[n].dtype) for n, x in given.items()}
        same_document = None
        if segments is not None:
            same_document = (segments[:, :, None] == segments[:, None, :])[:, None]
        for number, node in enumerate(self.nodes):
            offered: dict[str, Any] = {}
            if "key" in node.operation.keywords:
                offered["key"] = jax.random.fold_in(key, number)
            if same_document is not None and is_attention(node, same_document.shape[-1]):
                offered["same_document"] = same_document
            values[node.name] = apply(node, values, **offered)
        updates = {name: _read(values, value) for name, value in self.updates.items()}
        return [_read(values, value) for value in self.outputs], updates


def is_attention(node: Node, length: int) -> bool:
    """Whether `node` is attention, or the softmax of attention, among `length` positions."""
    shape = node.results[0].shape
    if "same_document" not in node.operation.keywords or len(shape) != 4 or shape[2] != length:
        return False
    return "softmax" not in node.target or (shape[3] == length and node.args[1] in (3, -1))


def apply(node: Node, values: Mapping[str, Any], **offered: Any) -> Any:
    """The result of `node`, given the values before it."""
    args, kwargs = jax.tree.map(
        lambda x: _read(values, x) if isinstance(x, Value) else x, (node.args, node.kwargs)
    )
    if "like" in node.operation.keywords:
        offered["like"] = node.result
    if not node.differentiable:
        args, kwargs = _map_arrays(lax.stop_gradient, (args, kwargs))
    types = [x.dtype for x in jax.tree.leaves((args, kwargs)) if isinstance(x, jax.Array)]
    types += [result.dtype for result in node.results]
    floats = [dtype for dtype in types if jnp.issubdtype(dtype, jnp.inexact)]
    if floats and node.elementwise:
        args, kwargs = jax.tree.map(functools.partial(_to_float, floats[-1]), (args, kwargs))
    elif floats and node.target != "aten._to_copy.default":
        # Beside floats, integers are positions, and no array has 2**31 of those along an axis.
        args, kwargs = _map_arrays(saturate, (args, kwargs))
    with _context(node, wide=not floats and np.dtype(np.int64) in types):
        try:
            returned = node.operation.function(*args, **kwargs, **offered)
        except TreadleError as error:
            raise TreadleError(f"In {describe(node.module)}: {error}") from None
        parts = list(returned) if isinstance(node.result, tuple) else [returned]
        parts = [_checked(node, *pair) for pair in zip(parts, node.results, strict=True)]
    return parts if isinstance(node.result, tuple) else parts[0]


def describe(module: str) -> str:
    """A module's name, for a message."""
    return f"the module {module}" if module else "the model's own forward"


def fits_int32(values: Array) -> bool:
    """Whether JAX's default integers can hold `values`, if they are integers."""
    if values.dtype.kind not in "iu" or not values.size:
        return True
    return bool(values.min() >= _INT32.min and values.max() <= _INT32.max)


def saturate(x: jax.Array) -> jax.Array:
    """`x` in JAX's default integers, if it is wider. What does not fit stops at their ends."""
    if x.dtype != np.int64 or jax.dtypes.canonicalize_dtype(np.int64) == np.int64:
        return x
    with jax.enable_x64(True):
        return jnp.clip(x, _INT32.min, _INT32.max).astype(np.int32)


@contextlib.contextmanager
def _context(node: Node, *, wide: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for part in filter(None, node.module.split(".")):
            stack.enter_context(jax.named_scope(part))
        if wide:
            # JAX would otherwise compute int64 in 32 bits, and a hash of token ids would wrap.
            stack.enter_context(jax.enable_x64(True))
        if node.full_precision:
            stack.enter_context(jax.default_matmul_precision("highest"))
        yield


def _checked(node: Node, result: Any, expected: TensorType) -> jax.Array:
    # An empty result is a placeholder, such as the statistics of a BatchNorm in evaluation.
    if jnp.shape(result) != expected.shape and expected.shape != (0,):
        raise TreadleError(
            f"The function registered for {node.target} gave the shape {jnp.shape(result)} in "
            f"{describe(node.module)}, where PyTorch gives {expected.shape}. Register one that "
            "handles these arguments, with treadle.pytorch.register."
        )
    return _cast(result, expected.dtype)


def _cast(x: Any, dtype: np.dtype[Any]) -> jax.Array:
    if isinstance(x, jax.Array) and x.dtype == dtype and not x.weak_type:
        return x
    wide = np.dtype(np.int64) in (dtype, getattr(x, "dtype", dtype))
    with jax.enable_x64(True) if wide else contextlib.nullcontext():
        return jnp.asarray(x, dtype)


def _to_float(dtype: np.dtype[Any], x: Any) -> Any:
    if not isinstance(x, jax.Array):
        return float(x) if isinstance(x, int) and abs(x) > _INT32.max else x
    return _cast(x, dtype) if jnp.issubdtype(x.dtype, jnp.integer) else x


def _map_arrays(fn: Callable[[jax.Array], jax.Array], tree: Any) -> Any:
    return jax.tree.map(lambda x: fn(x) if isinstance(x, jax.Array) else x, tree)


def _read(values: Mapping[str, Any], value: Value) -> Any:
    return values[value.name] if value.part is None else values[value.name][value.part]
