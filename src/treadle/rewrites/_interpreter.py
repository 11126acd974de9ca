"""Run a traced function again, with some of its operations replaced by a table of rules."""

import contextlib
import contextvars
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeVar

import jax
from jax.extend import core, source_info_util
from jax.extend.core import primitives

P = ParamSpec("P")
T = TypeVar("T")

# A jaxpr with or without its constants: two classes in JAX 0.10, one from 0.12.
Traced: TypeAlias = Any
# `rule(eqn, *inputs)` returns what `bind(eqn, *inputs)` would, or None to decline.
Rule: TypeAlias = Callable[..., Any]
# A key is a chain: `(first, second)` matches `second(first(*a), *b)`, and its rule gets `*a, *b`.
Rules: TypeAlias = Mapping[tuple[core.Primitive, ...], Rule]
# Given a jaxpr, says what to do to the values of some of its variables before anything reads them.
Edits: TypeAlias = Callable[[core.Jaxpr], Mapping[Any, Callable[[Any], Any]]]

ELEMENTWISE = (
    *("abs", "add", "div", "erf", "exp", "integer_pow", "log", "logistic", "max", "min", "mul"),
    *("neg", "rsqrt", "sqrt", "square", "sub", "tanh", "eq", "ge", "gt", "le", "lt", "ne"),
    *("and", "not", "or", "convert_element_type", "copy", "select_n"),
)

# The operations that are entered, and the parameters that hold their bodies.
_BODIES: Mapping[core.Primitive, tuple[str, ...]] = {
    primitives.jit_p: ("jaxpr",),
    primitives.scan_p: ("jaxpr",),
    primitives.remat_p: ("jaxpr",),
    primitives.while_p: ("cond_jaxpr", "body_jaxpr"),
    primitives.cond_p: ("branches",),
}

# JAX starts each body's name stack afresh, so this holds the operations around the current one.
_enclosing = contextvars.ContextVar[tuple[core.JaxprEqn, ...]]("enclosing", default=())


class Maker(NamedTuple):
    """An earlier operation, and the values that it was given."""

    eqn: core.JaxprEqn
    inputs: list[Any]


# Finds the operation that made a variable of the jaxpr that is being run.
_find_maker = contextvars.ContextVar[Callable[[Any], Maker | None]]("find_maker")
# The bodies that have been rewritten, by their ids and those of the rules. None keeps no record.
_rewritten = contextvars.ContextVar[dict[Any, Traced] | None]("rewritten", default=None)


def rewrite(
    fn: Callable[P, T],
    rules: Rules,
    edits: Edits | None = None,
    prepare: Callable[[Traced], Traced] = lambda traced: traced,
    *,
    reuses_bodies: bool = False,
) -> Callable[P, T]:
    """`fn` with `rules` applied. Rules keep shapes and dtypes, and create no array constants.

    `prepare` may first replace the traced function, which takes no arguments, with an equal one.
    With `reuses_bodies`, a body that many layers call is rewritten once, and so differentiated and
    lowered once. The rules must then neither ask for the scope nor keep anything.
    """

    @functools.wraps(fn)
    def rewritten(*args: P.args, **kwargs: P.kwargs) -> T:
        # Closing over the arguments keeps Python values, such as a training flag, concrete.
        traced, shapes = jax.make_jaxpr(lambda: fn(*args, **kwargs), return_shape=True)()
        traced, token = prepare(traced), _rewritten.set({} if reuses_bodies else None)
        try:
            outputs = evaluate(traced, rules, edits=edits)
        finally:
            _rewritten.reset(token)
        result: T = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
        return result

    return rewritten


def evaluate(traced: Traced, rules: Rules, *args: Any, edits: Edits | None = None) -> list[Any]:
    """The outputs of `traced` on `args`, with `rules` applied, and `edits` to their variables."""
    jaxpr = opened(traced)
    values = dict(zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True))
    values.update(zip(jaxpr.invars, args, strict=True))
    makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
    changes = edits(jaxpr) if edits else {}

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    def find_maker(atom: Any) -> Maker | None:
        eqn = makers.get(atom) if isinstance(atom, core.Var) else None
        return None if eqn is None else Maker(eqn, list(map(read, eqn.invars)))

    def matches(eqn: core.JaxprEqn) -> Iterator[Any]:
        for chain, rule in rules.items():
            if chain[-1] is eqn.primitive and (atoms := _chain_inputs(eqn, chain[:-1], makers)):
                yield rule(eqn, *map(read, atoms))
        names = _BODIES.get(eqn.primitive, ())
        bodies = {name: _enter(eqn.params[name], rules, edits) for name in names}
        yield bind(eqn, *map(read, eqn.invars), **bodies)

    for eqn in jaxpr.eqns:
        tokens = _enclosing.set((*_enclosing.get(), eqn)), _find_maker.set(find_maker)
        try:
            with at_source(eqn):
                outputs = next(found for found in matches(eqn) if found is not None)
        finally:
            _enclosing.reset(tokens[0])
            _find_maker.reset(tokens[1])
        outputs = outputs if eqn.primitive.multiple_results else [outputs]
        for var, value in zip(eqn.outvars, outputs, strict=True):
            values[var] = changes[var](value) if var in changes else value
    return [read(atom) for atom in jaxpr.outvars]


def first_of(*rules: Rule) -> Rule:
    """The rule that tries each of `rules` in turn."""
    return lambda *args: next((out for rule in rules if (out := rule(*args)) is not None), None)


def maker_of(atom: Any, primitive: core.Primitive) -> Maker | None:
    """For a rule: the operation that made `atom`, if it is a `primitive` in the same body."""
    maker = _find_maker.get()(atom)
    return maker if maker and maker.eqn.primitive is primitive else None


def current_scope() -> str:
    """The `jax.named_scope`s around the operation that a rule is given, as in `block/router`."""
    stacks = "/".join(str(eqn.source_info.name_stack) for eqn in _enclosing.get())
    # Transforms appear in a name stack as in `vmap(block)`.
    return "/".join(filter(None, re.sub(r"\w+\(|\)", "", stacks).split("/")))


@contextlib.contextmanager
def at_source(eqn: core.JaxprEqn) -> Iterator[None]:
    """Makes errors and profiles point at the user's own line and scope, as they did for `eqn`."""
    scope = source_info_util.current_name_stack() + eqn.source_info.name_stack
    origin = source_info_util.user_context(eqn.source_info.traceback, name_stack=scope)
    with origin, eqn.ctx.manager:
        yield


def bind(eqn: core.JaxprEqn, *inputs: Any, **changes: Any) -> Any:
    """Run the operation of `eqn` on `inputs`, with `changes` to its parameters."""
    return eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params({**eqn.params, **changes}))


def equations(traced: Traced) -> Iterator[core.JaxprEqn]:
    """Every equation of `traced`, at any depth."""
    for eqn in opened(traced).eqns:
        yield eqn
        for body in core.jaxprs_in_params(eqn.params):
            yield from equations(body)


def _chain_inputs(
    eqn: core.JaxprEqn, before: Sequence[core.Primitive], makers: Mapping[Any, core.JaxprEqn]
) -> list[Any] | None:
    """The inputs of the whole chain, if the operations `before` made the first input of `eqn`."""
    atoms = list(eqn.invars)
    for primitive in reversed(before):
        maker = makers.get(atoms[0]) if isinstance(atoms[0], core.Var) else None
        if maker is None or maker.primitive is not primitive:
            return None
        atoms[:1] = maker.invars
    return atoms


def _enter(body: Traced, rules: Rules, edits: Edits | None) -> Traced:
    if isinstance(body, tuple):
        return tuple(_enter(branch, rules, edits) for branch in body)
    if (known := _rewritten.get()) is None:
        return _rewrite_body(body, rules, edits)
    if (key := (id(body), id(rules), edits)) not in known:
        # Holding the first two keeps their ids their own.
        known[key] = body, rules, _rewrite_body(body, rules, edits)
    return known[key][-1]


def _rewrite_body(body: Traced, rules: Rules, edits: Edits | None) -> Traced:
    present = {eqn.primitive for eqn in equations(body)}
    if not any(map(present.issuperset, rules)):
        return body
    types = [var.aval for var in opened(body).invars]
    traced = jax.make_jaxpr(functools.partial(evaluate, body, rules, edits=edits))(*types)
    return traced if hasattr(body, "consts") else traced.jaxpr


def opened(traced: Traced) -> Any:
    return traced.jaxpr if hasattr(traced, "consts") else traced
