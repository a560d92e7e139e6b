"""Counterfactual samples that hide the decisive regions or words."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.arrays import check_count, check_range, expand_like, is_float, widen
from cvljax._core.sharding import shard_like
from cvljax._core.tracing import hoist, vary
from cvljax.counterfactual._problem import Objective, Problem, Terms


@dataclasses.dataclass(frozen=True)
class CSS(Objective):
    r"""Hide an example's decisive regions or words, and train the model to give up its answer.

    Each example draws one modality. A position's contribution is the gradient of the observed
    answers' logits, summed over its features, and the largest are decisive. The model answers
    from those alone. Its likeliest answers are then struck from the targets of a further example,
    which has every position but the decisive ones. That example's loss is added to the factual one.

    With `Prediction.sigmoid` it is the binary cross-entropy against the remaining targets. A
    softmax cannot be trained towards no answer, so there the struck answers' share of the targets
    goes to $-\log(1 - p(\text{any of them}))$.

    It needs `Prediction.logits` and `make_loss(..., targets=)`. Floating-point leaves must have
    shape `(batch, positions, ...)`. They are zeroed where hidden, and an entry's boolean leaves of
    shape `(batch, positions)` are cleared there. One real position always stays, so an example
    that has only one gets no further loss. `Info.u` is the share of real positions that stayed.

    Attributes:
        strength: The weight of the further example.
        positions: How many regions or words are decisive.
        answers: How many of the likeliest answers are struck.

    References:
        Chen et al. (2020), Counterfactual Samples Synthesizing for Robust Visual Question
        Answering, arXiv:2003.06576.
    """

    strength: float = 1.0
    _: dataclasses.KW_ONLY
    positions: int = 1
    answers: int = 5

    def __post_init__(self) -> None:
        check_range(self.strength, "strength", 0)
        check_count(self.positions, "positions")
        check_count(self.answers, "answers")

    def terms(self, problem: Problem, key: Array) -> Terms:
        if (targets := problem.targets) is None:
            raise ValueError(
                "CSS changes the answers, so it needs make_loss(..., targets=lambda batch: ...) "
                "and a Prediction with logits."
            )
        losses = problem.prediction.loss
        # Sorted, so that the draws do not depend on the order that the user lists them in.
        real = {name: _real_positions(problem, name) for name in sorted(problem.factual)}
        drawn = jax.vmap(lambda key: jax.random.randint(key, (), 0, len(real)))(problem.keys(key))
        drawn, contributions = shard_like(drawn, losses), _contributions(problem, targets)
        decisive, rest = {}, {}
        for number, (name, own) in enumerate(real.items()):
            count = jnp.where(drawn == number, own.sum(1) - 1, 0)
            decisive[name] = _largest(contributions[name], own, self.positions, count)
            rest[name] = own & ~decisive[name] & decisive[name].any(1, keepdims=True)

        def logits_without(hidden: dict[str, Array]) -> Array:
            changed = {name: _hide(problem.factual[name], at) for name, at in hidden.items()}
            return widen(jnp.asarray(problem.score(changed).logits))

        alone = lax.stop_gradient(logits_without(rest))
        struck = _largest(alone, alone != -jnp.inf, self.answers, None)
        loss = _binary_loss if problem.prediction.sigmoid else _softmax_loss
        further = loss(logits_without(decisive), widen(targets), struck)
        changed = jnp.concatenate(list(decisive.values()), axis=1).any(1)
        further = jnp.where(changed, self.strength * further, 0).astype(losses.dtype)

        def kept(name: str) -> Array:
            hidden, total = (x[name].sum(1, dtype=losses.dtype) for x in (decisive, real))
            return 1 - hidden / jnp.maximum(total, 1)

        return Terms(losses + further, u={name: kept(name) for name in real})


def _real_positions(problem: Problem, name: str) -> Array:
    """Those that `mask=` and the entry's own masks all allow."""
    leaves = list(map(jnp.asarray, jax.tree.leaves(problem.factual[name])))
    shapes = {x.shape[:2] if x.ndim > 2 else None for x in leaves if is_float(x)}
    if len(shapes) != 1 or (shape := shapes.pop()) is None:
        raise ValueError(
            f"CSS hides positions, so {name!r} must have shape (batch, positions, features), not "
            f"{[x.shape for x in leaves]}. Name the entries that have, with "
            "make_loss(..., modalities=[name])."
        )
    given = [jnp.asarray(x).astype(bool) for x in jax.tree.leaves(problem.masks.get(name))]
    real = shard_like(jnp.ones(shape, bool), leaves)
    for mask in (*given, *leaves):
        if mask.dtype == bool and mask.shape == shape:
            real &= mask
    return real  # type: ignore[no-any-return]


def _contributions(problem: Problem, targets: Array) -> dict[str, Array]:
    """Shape `(batch, positions)`: the slope of the answers' logits as all its features rise."""

    def total(shifts: dict[str, Array]) -> Array:
        def shift(name: str) -> Any:
            return jax.tree.map(
                lambda x: x + expand_like(shifts[name], x).astype(x.dtype) if is_float(x) else x,
                problem.factual[name],
            )

        logits = jnp.asarray(problem.score({name: shift(name) for name in shifts}).logits)
        return jnp.sum(jnp.where(targets > 0, widen(logits), 0))

    zeros = {n: jnp.zeros_like(_real_positions(problem, n), "float32") for n in problem.factual}
    # Cutting the closure off keeps an outer grad away, which not every model can take twice.
    model = hoist(total, zeros)
    consts = [lax.stop_gradient(c) for c in model.consts]
    # Outside `jit`, the gradient of a sum over a sharded batch would need the mesh to be set.
    slopes: dict[str, Array] = jax.jit(jax.grad(model.call, 1))(consts, vary(zeros, model.axes))
    return slopes


def _largest(scores: Array, allowed: Array, count: int, most: Array | None) -> Array:
    """Marks each row's `count` largest allowed scores, but at most `most`. The first wins a tie."""
    left, places = allowed, jnp.arange(scores.shape[1])[None]
    for taken in range(min(count, scores.shape[1])):
        best = jnp.argmax(jnp.where(left, scores, -jnp.inf), axis=1, keepdims=True) == places
        left &= ~(best if most is None else best & (taken < most)[:, None])
    return allowed & ~left


def _hide(entry: Any, hidden: Array) -> Any:
    def hide(x: Array) -> Array:
        if is_float(x) or (x.dtype == bool and x.shape == hidden.shape):
            return jnp.where(expand_like(hidden, x), jnp.zeros((), x.dtype), x)
        return x

    return jax.tree.map(hide, entry)


def _binary_loss(logits: Array, targets: Array, struck: Array) -> Array:
    kept = jnp.where(struck, 0, targets)
    return jnp.sum(jax.nn.softplus(logits) - kept * jnp.where(kept > 0, logits, 0), axis=1)


def _softmax_loss(logits: Array, targets: Array, struck: Array) -> Array:
    shares = targets / jnp.maximum(targets.sum(1, keepdims=True), 1e-6)
    log_p, gone = jax.nn.log_softmax(logits), struck & (targets > 0)
    others = ~gone & (logits != -jnp.inf)
    # If every possible answer is struck, there is nothing to prefer.
    otherwise = jax.nn.logsumexp(log_p, 1, where=others | ~others.any(1, keepdims=True))
    each = jnp.where(gone, otherwise[:, None], jnp.where(shares > 0, log_p, 0))
    return -jnp.sum(shares * each, axis=1)
