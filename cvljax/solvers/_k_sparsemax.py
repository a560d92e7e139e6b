"""Sparsemax over the k best outcomes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cvljax._core.arrays import as_float_tree, check_count, widen
from cvljax._core.mixture import Mixture, Status, assemble, narrowed, unless_failed
from cvljax._core.tracing import vary, varying_axes
from cvljax.simplex import sparsemax
from cvljax.structures import Categorical, Structure
from cvljax.structures._structure import keeps_stale_top_k, require


def k_sparsemax(
    scores: Any,
    k: int,
    structure: Structure = Categorical(),  # noqa: B008 (frozen)
    *,
    lengths: Any = None,
) -> Mixture:
    r"""The closest distribution to the outcomes' scores that has at most k non-zeros.

    $$\arg\min_{p \in \Delta,\ \|p\|_0 \le k} \|p - s\|^2$$

    It equals sparsemax over the k best outcomes, so it caps the cost of an expectation and
    needs only `structure.top_k`. The result is `exact`, meaning equal to sparsemax over all
    outcomes, when a candidate gets probability zero or no other outcome exists.

    Args:
        scores: The structure's scores; `(*batch, K)` for classes.
        k: The number of slots. It may exceed the number of outcomes.
        structure: Anything with a `top_k` method. A subclass of classes or bits that changes
            `argmax` must change `top_k` too, or the result is never `exact`.
        lengths: The real size of each padded example.

    Returns:
        A `Mixture` with k slots, likeliest first. Gradients flow through its `probs` and
        `marginals`.

    Examples:
        >>> mixture = k_sparsemax(jnp.array([0.5, -1.0, 1.0, -2.0]), 3)
        >>> mixture.probs.tolist(), mixture.outcomes.tolist(), bool(mixture.exact)
        ([0.75, 0.25, 0.0], [2, 0, -1], True)

    References:
        Correia et al. (2020), Efficient Marginalization of Discrete and Structured Latent
        Variables via Sparsity, arXiv:2007.01919.
    """
    check_count(k, "k")
    require(structure, "top_k")
    scores = as_float_tree(getattr(structure, "_like_indicators", lambda x: x)(scores))
    dtype = jnp.result_type(*jax.tree.leaves(scores))
    top_k, stale = structure.top_k, keeps_stale_top_k(structure)
    if stale and hasattr(structure, "_top_k_by_argmax"):
        top_k, stale = structure._top_k_by_argmax, False

    def candidates(scores: Any) -> tuple[Array, tuple[Array, Array]]:
        # One more than k shows whether k covers every outcome.
        outcomes, best = top_k(scores, k + 1, lengths)
        outcomes = jax.lax.slice_in_dim(outcomes, 0, k, axis=best.ndim - 1)
        return best[..., :k], (outcomes, best[..., k] == -jnp.inf)

    # Shared scores must vary like the rest, or their marginals would be summed over devices.
    wide = vary(jax.tree.map(widen, scores), varying_axes((scores, lengths)))
    linearised = jax.vjp(candidates, wide, has_aux=True)
    best, pull_back, (outcomes, covered) = linearised
    probs = sparsemax(best)
    # A score's gradient is its outcome's indicators, so this is the sum of p(z) a(z).
    (marginals,) = pull_back(probs)

    bad = jnp.any(jnp.isnan(probs), axis=-1)
    certified = (covered | jnp.any(probs == 0, axis=-1)) & (not stale)
    status = jnp.select(
        [bad, jnp.all(probs == 0, axis=-1), certified],
        [Status.BAD_SCORES.value, Status.INFEASIBLE.value, Status.EXACT.value],
        Status.UNCERTIFIED.value,
    )
    return narrowed(assemble(probs, outcomes, unless_failed(marginals, status), status), dtype)
