"""The contract that a structure must keep."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from cvljax._core.arrays import as_float_tree
from cvljax.solvers import sparsemap
from cvljax.structures import Structure
from cvljax.structures._polytopes.polytope import flatten, unflatten
from cvljax.structures._structure import available
from cvljax.testing._checks import require, require_close
from cvljax.testing._distributions import assert_valid_mixture

Flat = NDArray[np.float64]
"""One row of parts for each example or outcome."""

_SAMPLES, _TOP = 64, 4
_DRAWS = 10_000


@dataclasses.dataclass(frozen=True)
class _Trial:
    structure: Structure
    like: Any
    atol: float

    def shaped(self, rows: Flat) -> Any:
        return unflatten(jnp.asarray(rows), self.like, 0)

    def flat(self, parts: Any, *batch: int) -> Flat:
        found = [x.shape for x in jax.tree.leaves(parts)]
        wanted = [batch + x.shape for x in jax.tree.leaves(self.like)]
        require(found == wanted, f"Indicators must have the shapes {wanted}, not {found}.")
        return np.asarray(flatten(parts, batch), np.float64)

    def best(self, scores: Flat) -> Flat:
        parts = self.flat(jax.jit(self.structure.argmax)(self.shaped(scores)), len(scores))
        require((parts == 0) | (parts == 1), "argmax must give zeros and ones.")
        return parts


def _total(scores: Flat, parts: Flat) -> Flat:
    total: Flat = np.where(parts > 0, scores, 0).sum(-1)
    return total


def assert_valid_structure(
    structure: Structure, scores: Any, *, outcomes: Any = None, seed: int = 0
) -> None:
    """Each operation that `structure` has agrees with the others, and `sparsemap` solves it.

    It draws 64 examples of scores: small, large, tied, all negative and all positive. No answer of
    `argmax` may be beaten by another outcome, also once one of its parts is forbidden with `-inf`.
    `top_k`, `marginals`, `log_partition`, `sample` and the conversions are checked if they exist.
    Padding is not.

    Args:
        structure: Your structure, or the result of `from_map`.
        scores: One small example, for its shapes and type. They must be those of the indicators.
        outcomes: The indicators of every outcome, along a leading axis. Without them, an answer is
            compared with the other answers only, and nothing shows that it is allowed.
        seed: Fixes the scores.

    Examples:
        >>> from cvljax.structures import from_map
        >>> def one_of(scores):
        ...     return jax.nn.one_hot(jnp.abs(scores).argmax(), 3)
        >>> assert_valid_structure(from_map(one_of), jnp.zeros(3))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        AssertionError: argmax must find the best outcome. For the scores ...
    """
    require(isinstance(structure, Hashable), "A structure must be hashable; freeze the dataclass.")
    like = as_float_tree(scores)
    offered = available(structure)
    require("argmax" in offered, "The structure has no argmax, against which all else is checked.")
    size, rng = flatten(like, ()).size, np.random.default_rng(seed)
    trial = _Trial(structure, like, 1e-4 * np.sqrt(size))
    rows = rng.normal(size=(_SAMPLES, size)) * rng.choice([0.5, 1, 3], (_SAMPLES, 1))
    rows[:8], rows[8:12], rows[12:16] = rows[:8].round(), -abs(rows[8:12]), abs(rows[12:16])
    rows[0] = 0
    best = trial.best(rows)
    known = np.unique(best, axis=0)
    if outcomes is not None:
        listed = as_float_tree(outcomes)
        known = trial.flat(listed, len(jax.tree.leaves(listed)[0]))
    _check_argmax(trial, rows, known, "argmax must find the best outcome.", outcomes is not None)
    forbidden = np.where(np.arange(size) == best.argmax(1)[:, None], -np.inf, rows)
    _check_argmax(trial, forbidden, known, "argmax must avoid a part that scores -inf.", False)
    converts = {"to_outcome", "to_indicators"} <= set(offered)
    if converts:
        parts = trial.shaped(best)
        back = structure.to_indicators(structure.to_outcome(parts), parts)
        require_close(trial.flat(back, _SAMPLES), best, 0, "to_indicators must undo to_outcome.")
    if "top_k" in offered:
        _check_top_k(trial, rows, known, converts, complete=outcomes is not None)
    if "log_partition" in offered:
        _check_gibbs(trial, rows, known, "marginals" in offered, complete=outcomes is not None)
    if converts and {"sample", "marginals"} <= set(offered):
        _check_samples(trial, rng.normal(size=size), seed)
    mixture = sparsemap(trial.shaped(rows[8:24]), structure)
    assert_valid_mixture(mixture, structure if converts else None, atol=trial.atol)


def _check_argmax(trial: _Trial, scores: Flat, known: Flat, claim: str, complete: bool) -> None:
    for row, parts in zip(scores, trial.best(scores), strict=True):
        rival = known[_total(row, known).argmax()]
        shown = f"For the scores {row.round(2)} it gave {parts.astype(int)}"
        better = _total(row, parts) >= _total(row, rival) - trial.atol
        require(better, f"{claim} {shown}, but {rival.astype(int)} is better.")
        require(not complete or (known == parts).all(1).any(), f"{shown}, which is no outcome.")


def _check_top_k(trial: _Trial, scores: Flat, known: Flat, converts: bool, complete: bool) -> None:
    codes, found = jax.device_get(trial.structure.top_k(trial.shaped(scores), _TOP))
    ranked = -np.sort(-_total(scores[:, None], known), axis=1)[:, :_TOP]
    ranked = np.pad(ranked, [(0, 0), (0, _TOP - ranked.shape[1])], constant_values=-np.inf)
    require(found[:, 1:] <= found[:, :-1], "top_k must list the best first.")
    require(found >= ranked - trial.atol, "top_k must miss no better outcome.")
    count, real = _TOP if complete else 1, found > -np.inf
    claim = "top_k's scores must be those of the best outcomes."
    require_close(found[:, :count], ranked[:, :count], trial.atol, claim)
    for own, used in zip(codes, real, strict=True):
        require(len(np.unique(own[used], axis=0)) == used.sum(), "top_k must repeat no outcome.")
    if converts:
        like = trial.shaped(np.repeat(scores[:, None], _TOP, axis=1))
        parts = trial.flat(trial.structure.to_indicators(codes, like), _SAMPLES, _TOP)
        claim = "top_k's scores must belong to its outcomes."
        require_close(found[real], _total(scores[:, None], parts)[real], trial.atol, claim)


def _check_gibbs(trial: _Trial, scores: Flat, known: Flat, marginals: bool, complete: bool) -> None:
    found, pull_back = jax.vjp(trial.structure.log_partition, trial.shaped(scores))
    least = np.logaddexp.reduce(_total(scores[:, None], known), axis=1)
    claim = "log_partition must be the log of the sum over all outcomes."
    require(np.asarray(found) >= least - trial.atol, claim)
    if complete:
        require_close(found, least, trial.atol, claim)
    if marginals:
        claim = "marginals must be the gradient of log_partition."
        slopes = pull_back(jnp.ones_like(found))[0]
        require_close(trial.structure.marginals(trial.shaped(scores)), slopes, trial.atol, claim)


def _check_samples(trial: _Trial, row: Flat, seed: int) -> None:
    structure, scores = trial.structure, trial.shaped(np.tile(row, (_DRAWS, 1)))
    drawn = structure.to_indicators(structure.sample(jax.random.key(seed), scores), scores)
    means = structure.marginals(trial.shaped(np.tile(row, (_SAMPLES, 1))))
    # Five standard errors, for a part that half of the draws have.
    found, atol = trial.flat(drawn, _DRAWS).mean(0), 2.5 / np.sqrt(_DRAWS)
    require_close(found, trial.flat(means, _SAMPLES)[0], atol, "Samples must average to marginals.")
