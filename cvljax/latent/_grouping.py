"""Running `fn` on a chunk whose pairs all have one outcome.

The outcome is then not batched, so `W[z]` is one slice and `lax.switch` runs one branch. Left to
JAX, the gradient of that slice would still be a whole table for every chunk. So the lookups are
taken out of `fn`, and their gradients are added to the table's in place.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.arrays import is_differentiable
from cvljax._core.jaxprs import Steps, cost, primitives
from cvljax._core.tracing import Axes, Hoisted, vary, varying_axes
from cvljax.latent._support import quarter_of

_LOOKUPS = ("dynamic_slice", "gather")
# What a turn of the loop costs by itself, in the units of `cost`.
_OVERHEAD = 10_000


def group_size(batch: int, classes: int) -> int:
    """The default chunk: an even share of two outcomes for each example."""
    return min(max(2 * batch // classes, 128), 1024)


def summed_over(consts: list[Array], axes: Axes) -> Axes:
    """The mesh axes over which the gradient of some replicated constant is summed."""
    return frozenset(a for c in consts if is_differentiable(c) for a in axes - varying_axes(c))


def may_deadlock(fn: Hoisted) -> bool:
    """Whether a sum over devices may stand in a branch that only some of them would take."""
    return bool(summed_over(fn.consts, fn.axes)) and "cond" in primitives(fn.jaxpr)


def grouping_pays(fn: Hoisted, pair: Any, batch: int, slots: int, classes: int) -> bool:
    """Whether what grouping saves in copies and branches outweighs its part-filled chunks."""
    if may_deadlock(fn):
        return False
    width = quarter_of(group_size(batch, classes))
    apart, together = _chunk_costs(fn, pair, width)
    # The support is known only at run time. Grouping gains on any that is larger than this.
    pairs = batch * min(slots, 2)
    groups = min(classes, pairs)
    chunks = max(groups, pairs / width + groups / 2)
    # A near tie goes to grouping, which needs less memory.
    return apart > 2 * together and chunks * together < 2 * apart * pairs / width


def _chunk_costs(fn: Hoisted, pair: Any, width: int) -> tuple[float, float]:
    """The cost of `width` pairs with an outcome each, and with one for all."""

    def chunk(axis: int | None, consts: list[Array], inputs: Any, outcome: Array) -> Any:
        def repeat(x: Array) -> Array:
            return jnp.broadcast_to(x, (width, *x.shape))

        args = jax.tree.map(repeat, inputs), outcome if axis is None else repeat(outcome)
        return jax.vmap(fn.call, (None, (0, axis)), axis_size=width)(consts, args)

    apart, together = (
        _OVERHEAD + cost(jax.make_jaxpr(functools.partial(chunk, axis))(fn.consts, *pair).jaxpr)
        for axis in (0, None)
    )
    return apart, together


class Grouped:
    """`fn` in two parts: the lookups that the outcome alone decides, and the rest."""

    def __init__(self, fn: Hoisted) -> None:
        self._axes, self._steps = fn.axes, Steps(fn.jaxpr, _LOOKUPS)
        steps, count = self._steps, len(fn.consts)
        self._consts, self._inputs = steps.inputs[:count], steps.inputs[count:-1]
        self._outcome = steps.inputs[-1]
        of_inputs, of_outcome = steps.following(self._inputs), steps.following([self._outcome])
        self._lookups = [
            step
            for step in steps.steps
            if step.eqn.primitive.name in _LOOKUPS
            and is_differentiable(step.eqn.invars[0].aval)
            and step.reads[0] not in of_outcome
            and step.writes[0] in of_outcome - of_inputs
        ]
        self._tables = list(dict.fromkeys(step.reads[0] for step in self._lookups))
        self._slices = [step.writes[0] for step in self._lookups]
        rest = steps.needed(steps.outputs, set(self._slices))
        read = {*steps.outputs, *(i for step in rest for i in step.reads)}
        self.used = [i in read for i in self._consts]
        """For each constant, whether the rest reads it too."""

    def tables(self, consts: list[Array]) -> list[Array]:
        """What is looked up in: constants, or functions of them such as a cast."""
        found = self._steps.compute(self._tables, dict(zip(self._consts, consts, strict=True)))
        return [jnp.asarray(table) for table in found]

    def look_up(
        self, consts: list[Array], tables: list[Array], outcomes: Array
    ) -> tuple[list[Array], list[list[Array]]]:
        """Each lookup's slice, and its indices."""
        known = dict(zip(self._consts + self._tables, consts + tables, strict=True))
        known[self._outcome] = vary(outcomes[0], self._axes)
        wanted = [i for step in self._lookups for i in (*step.writes, *step.reads[1:])]
        found = dict(zip(wanted, self._steps.compute(wanted, known), strict=True))
        indices = [[found[i] for i in step.reads[1:]] for step in self._lookups]
        return [found[i] for i in self._slices], indices

    def run(
        self, consts: list[Array], slices: list[Array], inputs: list[Array], outcomes: Array
    ) -> list[Array]:
        known = dict(zip(self._consts + self._slices, consts + slices, strict=True))
        known[self._outcome] = vary(outcomes[0], self._axes)

        def pair(inputs: list[Array]) -> Any:
            own = dict(zip(self._inputs, vary(inputs, self._axes), strict=True))
            values = self._steps.compute(self._steps.outputs, known | own, effects=True)
            return vary([jnp.asarray(value) for value in values], self._axes)

        return jax.vmap(pair, axis_size=len(outcomes))(inputs)  # type: ignore[no-any-return]

    def add_back(
        self, totals: list[Array], slices: list[Array], indices: list[list[Array]]
    ) -> list[Array]:
        """Add the slices' gradients to their tables'."""
        totals = list(totals)
        for step, update, index in zip(self._lookups, slices, indices, strict=True):
            table = self._tables.index(step.reads[0])
            totals[table] = _add_at(totals[table], update, index, step.eqn)
        return totals


def _add_at(total: Array, update: Array, index: list[Array], lookup: Any) -> Array:
    update = update.astype(total.dtype)
    if lookup.primitive.name == "dynamic_slice":
        update += lax.dynamic_slice(total, index, update.shape)
        return lax.dynamic_update_slice(total, update, index)
    dims = lookup.params["dimension_numbers"]
    numbers = lax.ScatterDimensionNumbers(
        dims.offset_dims,
        dims.collapsed_slice_dims,
        dims.start_index_map,
        dims.operand_batching_dims,
        dims.start_indices_batching_dims,
    )
    return lax.scatter_add(total, index[0], update, numbers, mode=lookup.params["mode"])


class Ungrouped:
    """`fn` whole, with an outcome for each pair. It has the methods of `Grouped`."""

    def __init__(self, fn: Hoisted) -> None:
        self._call, self.used = fn.call, [True] * len(fn.consts)

    def tables(self, consts: list[Array]) -> list[Array]:
        return []

    def look_up(
        self, consts: list[Array], tables: list[Array], outcomes: Array
    ) -> tuple[list[Array], list[list[Array]]]:
        return [], []

    def run(
        self, consts: list[Array], slices: list[Array], inputs: list[Array], outcomes: Array
    ) -> list[Array]:
        return jax.tree.leaves(jax.vmap(self._call, in_axes=(None, 0))(consts, (inputs, outcomes)))

    def add_back(
        self, totals: list[Array], slices: list[Array], indices: list[list[Array]]
    ) -> list[Array]:
        return totals
