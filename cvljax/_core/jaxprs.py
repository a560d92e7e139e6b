"""Reading a user's traced function: what it computes, what that costs, and its parts."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

T = TypeVar("T")

# About as many operations of a matrix product take the time of writing one number.
_PRODUCT_SPEED = 64


def _inner(eqn: Any) -> list[Any]:
    values = jax.tree.leaves(list(eqn.params.values()))
    return [getattr(x, "jaxpr", x) for x in values if hasattr(x, "eqns")]


def primitives(jaxpr: Any) -> Iterator[str]:
    for eqn in jaxpr.eqns:
        yield eqn.primitive.name
        for inner in _inner(eqn):
            yield from primitives(inner)


def cost(jaxpr: Any) -> float:
    """A rough running time, in numbers written."""
    return sum(map(_cost, jaxpr.eqns))


def _cost(eqn: Any) -> float:
    name, inner = eqn.primitive.name, [cost(x) for x in _inner(eqn)]
    if inner:
        return max(inner) if name == "cond" else float(sum(inner) * eqn.params.get("length", 1))
    written, terms = sum(math.prod(getattr(v.aval, "shape", ())) for v in eqn.outvars), 0
    if name == "dot_general":
        terms = math.prod(
            eqn.invars[0].aval.shape[i] for i in eqn.params["dimension_numbers"][0][0]
        )
    elif name == "conv_general_dilated":
        kernel = eqn.invars[1].aval
        terms = kernel.size // max(kernel.shape[eqn.params["dimension_numbers"].rhs_spec[0]], 1)
    return written * (1 + 2 * terms / _PRODUCT_SPEED)


def _fingerprint(x: Any) -> Hashable:
    """Equal for two jaxprs only if they compute the same values."""
    if isinstance(x, tuple | list):
        return tuple(map(_fingerprint, x))
    if not hasattr(x, "eqns"):
        # An array counts by identity, which holds while `Traced` keeps it alive.
        return (type(x), x) if isinstance(x, Hashable) and not hasattr(x, "devices") else id(x)
    jaxpr, numbers = getattr(x, "jaxpr", x), dict[Any, int]()

    def name(v: Any) -> Hashable:
        if isinstance(v, Literal):
            return v.aval, np.asarray(v.val).tobytes()
        return v.aval, numbers.setdefault(v, len(numbers))

    def equation(eqn: Any) -> Hashable:
        params = eqn.params
        if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
            # The rules are new objects in every trace, and do not change the values.
            params = {"call_jaxpr": params["call_jaxpr"]}
        variables = tuple(map(name, (*eqn.invars, *eqn.outvars)))
        return eqn.primitive, variables, _fingerprint(list(params.items()))

    return (
        tuple(map(name, (*jaxpr.constvars, *jaxpr.invars))),
        tuple(map(equation, jaxpr.eqns)),
        tuple(map(name, jaxpr.outvars)),
        tuple(map(id, getattr(x, "consts", ()))),
    )


@dataclasses.dataclass(frozen=True)
class Traced:
    """A function as a cache key. Two are equal if they compute the same, closures or not."""

    key: Hashable
    fn: Callable[..., Any] = dataclasses.field(compare=False)
    jaxpr: Any = dataclasses.field(compare=False)

    @classmethod
    def of(cls, fn: Callable[..., Any], jaxpr: Any, settings: Hashable = None) -> "Traced":
        """`jaxpr` and `settings` must decide all that `fn` does with its arguments."""
        return cls((_fingerprint(jaxpr), settings), fn, jaxpr)


@functools.partial(jax.jit, static_argnums=0)
def _call(traced: Traced, args: tuple[Any, ...]) -> Any:
    return traced.fn(*args)


def compiled_once(
    fn: Callable[..., T], args: tuple[Any, ...], jaxpr: Callable[[], Any], settings: Hashable
) -> T:
    """`fn(*args)`. Outside all transformations it is compiled, once for each `Traced.of`."""
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(args)):
        return fn(*args)
    result: T = _call(Traced.of(fn, jaxpr(), settings), args)
    return result


class Step(NamedTuple):
    """An equation, with its operands and results numbered."""

    eqn: Any
    reads: list[int]
    writes: list[int]


class Steps:
    """A jaxpr from which any values can be computed, given any others.

    Jitted calls that hold one of the primitives `expose` are replaced by their own steps.

    Attributes:
        inputs: The numbers of the jaxpr's constants, and then of its arguments.
        outputs: Those of its results.
    """

    def __init__(self, jaxpr: Any, expose: Iterable[str]) -> None:
        self._jaxpr, self._expose = jaxpr, frozenset(expose)
        self._fixed: dict[int, Any] = {}
        self._count = 0
        self.steps: list[Step] = []
        self.inputs = [self._number() for _ in (*jaxpr.constvars, *jaxpr.invars)]
        self.outputs = self._add(jaxpr, self.inputs)

    def _number(self, *value: Any) -> int:
        self._count += 1
        if value:
            self._fixed[self._count] = value[0]
        return self._count

    def _opens(self, eqn: Any) -> bool:
        return eqn.primitive.name in ("jit", "pjit") and any(
            e.primitive.name in self._expose or self._opens(e) for e in eqn.params["jaxpr"].eqns
        )

    def _add(self, jaxpr: Any, inputs: list[int]) -> list[int]:
        numbers = dict(zip((*jaxpr.constvars, *jaxpr.invars), inputs, strict=True))

        def read(v: Any) -> int:
            return self._number(v.val) if isinstance(v, Literal) else numbers[v]

        for eqn in jaxpr.eqns:
            reads = list(map(read, eqn.invars))
            if self._opens(eqn):
                inner = eqn.params["jaxpr"]
                writes = self._add(inner.jaxpr, [*map(self._number, inner.consts), *reads])
            else:
                writes = [self._number() for _ in eqn.outvars]
                self.steps.append(Step(eqn, reads, writes))
            numbers.update(zip(eqn.outvars, writes, strict=True))
        return list(map(read, jaxpr.outvars))

    def following(self, sources: Iterable[int]) -> set[int]:
        """The values that depend on `sources`, or on a side effect."""
        found = set(sources)
        for step in self.steps:
            if step.eqn.effects or not found.isdisjoint(step.reads):
                found.update(step.writes)
        return found

    def needed(self, wanted: Iterable[int], known: set[int], effects: bool = False) -> list[Step]:
        """The steps that give `wanted` from `known`, and if asked those with side effects."""
        missing, steps = set(wanted) - known, []
        for step in reversed(self.steps):
            if (effects and step.eqn.effects) or not missing.isdisjoint(step.writes):
                missing |= set(step.reads) - known
                steps.append(step)
        return steps[::-1]

    def compute(self, wanted: list[int], known: dict[int, Any], effects: bool = False) -> list[Any]:
        values = self._fixed | known
        for eqn, reads, writes in self.needed(wanted, set(known), effects):
            pairs = zip(eqn.invars, reads, strict=True)
            operands = {v: values[i] for v, i in pairs if not isinstance(v, Literal)}
            # A jaxpr of one equation, since the way to bind a primitive changes between versions.
            one = self._jaxpr.replace(
                constvars=[],
                invars=list(operands),
                outvars=eqn.outvars,
                eqns=[eqn],
                effects=eqn.effects,
            )
            results = jaxpr_as_fun(ClosedJaxpr(one, []))(*operands.values())
            values.update(zip(writes, results, strict=True))
        return [values[i] for i in wanted]
