"""The smallest change that alters an answer, and the real examples that it resembles."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from cvljax._core.arrays import batch_size, check_count
from cvljax._core.serializing import serializable
from cvljax._core.sharding import over_slices, replicate, shard_like
from cvljax._core.tracing import hoist, vary
from cvljax.counterfactual._distance import as_rows
from cvljax.counterfactual._intervene import Modalities, check_inputs, mix


@serializable("cvljax.counterfactual.Flip")
class Flip(NamedTuple):
    """Where each answer changes. No field carries a gradient."""

    found: Bool[Array, " batch"]
    u: Float[Array, " batch"]
    """The largest u found at which the answer differs; 0 where none is, NaN where a score is."""
    answer: Int[Array, " batch"]
    """The answer at `u`."""


def flip(
    logits: Callable[[dict[str, Any]], Float[Array, "batch answers"]],
    factual: Modalities,
    partner: Modalities,
    *,
    partner_mask: Modalities | None = None,
    grid: int = 16,
    bisections: int = 8,
) -> Flip:
    """Find the smallest move towards each partner that changes the likeliest answer.

    This is the ideal that `search` relaxes. All the modalities given share one u. It walks from
    1 to 0 in `grid` steps and bisects the first step that changes the answer, so it can miss a
    change that comes and goes within a step.

    Args:
        logits: Maps inputs shaped like `factual` to the answers' scores.
        factual: As in `intervene`.
        partner: As in `intervene`.
        partner_mask: As in `intervene`.
        grid: The number of steps.
        bisections: How often that step is halved.

    Examples:
        >>> x, other = {"image": jnp.array([[1.0, 0.0]])}, {"image": jnp.array([[0.0, 3.0]])}
        >>> found = flip(lambda inputs: inputs["image"], x, other)
        >>> round(float(found.u[0]), 2), int(found.answer[0])
        (0.75, 1)
    """
    check_count(grid, "grid")
    check_count(bisections, "bisections", minimum=0)
    ones = jnp.ones(batch_size(jax.tree.map(jnp.asarray, factual), "factual"))
    factual, partner, _, masks = check_inputs(
        factual, partner, dict.fromkeys(factual, ones), partner_mask
    )

    ones = shard_like(ones, (factual, partner))

    def likeliest(u: Array) -> Array:
        scores = logits(mix(factual, partner, dict.fromkeys(factual, u), masks))
        if jnp.ndim(scores) != 2 or scores.shape[:1] != u.shape:
            raise ValueError(f"logits must return ({u.size}, answers), not {jnp.shape(scores)}.")
        return jnp.where(jnp.isnan(scores).any(-1), -1, jnp.argmax(scores, axis=-1))

    model = hoist(likeliest, ones)
    consts = [lax.stop_gradient(c) for c in model.consts]
    answers = lax.map(lambda u: model.call(consts, u * ones), jnp.linspace(1, 0, grid + 1))
    broken = jnp.any(answers < 0, axis=0)
    changed = (answers != answers[:1]) & ~broken[None]
    first, found = jnp.argmax(changed, axis=0), jnp.any(changed, axis=0)

    def halve(carry: tuple[Array, Array], width: Array) -> tuple[tuple[Array, Array], None]:
        u, answer = carry
        new = model.call(consts, u + width)
        differs = found & (new != answers[0])
        return (jnp.where(differs, u + width, u), jnp.where(differs, new, answer)), None

    at_first = jnp.arange(grid + 1)[:, None] == first[None]
    start = jnp.where(found, 1 - first / grid, 0), jnp.max(jnp.where(at_first, answers, -1), 0)
    widths = 0.5 ** jnp.arange(1, bisections + 1) / grid
    (u, answer), _ = lax.scan(halve, vary(start, model.axes), widths)
    return Flip(found, jnp.where(broken, jnp.nan, u), answer)


def nearest(
    queries: Any, candidates: Any, k: int = 4
) -> tuple[Int[Array, "batch k"], Float[Array, "batch k"]]:
    """The indices of the k candidates closest to each query, and their Euclidean distances.

    Both arguments are arrays or pytrees with a leading axis, such as the encodings of
    counterfactuals and of real examples. Only floating-point leaves count. A NaN distance comes
    last.

    Examples:
        >>> index, distance = nearest(jnp.array([[4.0]]), jnp.array([[0.0], [9.0], [3.0]]), k=2)
        >>> index.tolist(), distance.tolist()
        ([[2, 0]], [[1.0, 4.0]])
    """
    check_count(k, "k")
    ours, theirs = as_rows(queries, "queries"), replicate(as_rows(candidates, "candidates"))
    if ours.shape[1] != theirs.shape[1] or k > len(theirs):
        raise ValueError(
            f"candidates must be at least k = {k} rows of {ours.shape[1]} numbers, like the "
            f"queries, but are {len(theirs)} of {theirs.shape[1]}."
        )

    def closest(query: Array) -> tuple[Array, Array]:
        distances = jnp.linalg.norm(query[None] - theirs, axis=-1)
        _, index = lax.top_k(jnp.where(jnp.isnan(distances), -jnp.inf, -distances), k)
        return index, distances[index]

    index, distances = over_slices(lambda own: lax.map(closest, own), ours)
    return index, distances
