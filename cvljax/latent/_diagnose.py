"""Each estimator's gradient against the exact one, on the user's own model."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvljax._core.arrays import check_count, widen
from cvljax.latent._estimate import estimate, init_state
from cvljax.latent._estimators.estimator import Estimator
from cvljax.latent._estimators.marginalize import Dense, Marginalizer, SparseMAP, Sparsemax
from cvljax.latent._estimators.methods import applicable, check_pairing, resolve
from cvljax.latent._variable import MAX_ENUMERATED_BITS, Variable
from cvljax.structures import Categorical, Structure

Method = str | Estimator

# A test of the mean needs this many draws that are not the likeliest outcome.
_ENOUGH = 100
_MOST_OUTCOMES = 1024


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """One estimator's gradient g against the exact gradient g* of its own objective.

    Attributes:
        method: Its label.
        reference: The method that gives g*: `dense` for all that use the Gibbs distribution,
            and `sparsemax` or `sparsemap` for the sparse ones.
        norm: |g*|. The next three are relative to it, unless it is zero.
        bias: |mean of g - g*| / |g*|, over the draws.
        standard_error: The bias that noise alone would show, with that many draws.
        variance: The mean of |g - mean of g|^2 / |g*|^2.
        biased: Whether the error of the first half of the draws shows again in the second half,
            by four standard errors and beyond rounding. `None` if the draws are too few to tell,
            because nearly all would be the likeliest outcome. The variance is then unreliable too.
        calls: Decoder calls per example.
        seconds: The median time of one jitted gradient, with the state's update.
    """

    method: str
    reference: str
    norm: float
    bias: float
    standard_error: float
    variance: float
    biased: bool | None
    calls: float
    seconds: float


def diagnose(
    encode: Callable[[Any, Any], Any],
    decode: Callable[[Any, Any, Array], Array],
    params: Any,
    inputs: Any,
    methods: Iterable[Method] | Mapping[str, Method] | None = None,
    *,
    structure: Structure = Categorical(),  # noqa: B008 (frozen)
    lengths: Any = None,
    key: Array,
    features: Array | None = None,
    samples: int = 1000,
    warm_up: int = 300,
) -> list[Diagnosis]:
    """Measure the bias, variance and time of estimators on one batch of your model.

    The gradient is that of the batch's mean loss in all of `params`. To see the encoder's alone,
    close over the decoder's. This function compiles and times, so call it outside `jit`. Show
    the result with `cvljax.report.print_diagnosis` and `plot_diagnosis`. Products run, and are
    timed, at full precision.

    Args:
        encode: `(params, inputs) -> scores`, with one batch axis.
        decode: `(params, one example's inputs, z) -> loss`, like `estimate`'s `fn`.
        params: A pytree of floating-point arrays.
        inputs: A pytree whose leaves have a leading batch axis.
        methods: Names or estimators, or a dictionary of them by label; by default all that apply.
        structure: The exact gradient lists every outcome. So it may be classes, at most 16 bits,
            or any structure with `top_k` and at most 1,024 outcomes.
        lengths: The real size of each padded example.
        key: Fixes all draws.
        features: What a learned baseline sees; by default the probabilities.
        samples: The gradients drawn per method.
        warm_up: Steps that train each method's state, such as its baseline, with `params` fixed.
    """
    check_count(samples, "samples", minimum=4)
    check_count(warm_up, "warm_up", minimum=0)
    params, inputs, features = jax.tree.map(jnp.asarray, (params, inputs, features))
    scores = encode(params, inputs)
    variable = Variable.of(structure, scores, lengths)
    limit, chosen = (
        _outcomes(variable),
        _labelled(applicable(variable) if methods is None else methods),
    )
    for estimator in chosen.values():
        check_pairing(estimator, variable)
    width = (variable.scores if features is None else features).shape[-1]

    @functools.partial(jax.jit, static_argnums=0)
    def gradient(estimator: Estimator, operands: Any, state: Any, key: Array) -> Any:
        params, inputs, features = operands

        def loss(params: Any) -> tuple[Array, Any]:
            fn, scores = functools.partial(decode, params), encode(params, inputs)
            options: Any = {"structure": structure, "lengths": lengths, "features": features}
            result, new = estimate(fn, scores, inputs, estimator, key=key, state=state, **options)
            return jnp.mean(widen(result.loss)), (new, jnp.mean(result.calls))

        # Methods round different partial sums, which would pass for bias.
        with jax.default_matmul_precision("highest"):
            return jax.grad(loss, has_aux=True)(params)

    operands, (start, warming, drawing) = (params, inputs, features), jax.random.split(key, 3)
    exact = functools.cache(lambda reference: gradient(reference, operands, (), key)[0])
    dtypes = [x.dtype for x in jax.tree.leaves((scores, params))]
    coarsest = max(float(jnp.finfo(dtype).eps) for dtype in dtypes)  # type: ignore[no-untyped-call]
    tolerance = max(4 * coarsest, 1e-4)
    enough = samples * _unlikely_draws(variable, limit) >= _ENOUGH
    found = []
    for label, estimator in chosen.items():
        step = functools.partial(gradient, estimator, operands)
        state, reference = (
            init_state(estimator, start, width),
            _reference(estimator, variable, limit),
        )
        for own in jax.random.split(warming, warm_up) if state else ():
            state = step(state, own)[1][0]
        draw = functools.partial(step, state)
        noisy = not isinstance(estimator, Marginalizer)
        keys = jax.random.split(drawing, samples if noisy else 1)
        error, variance, recurs = _errors(draw, keys, exact(reference))
        norm = math.sqrt(_dot(exact(reference), exact(reference)))
        bias, variance = error / (norm or 1), variance / (norm or 1) ** 2
        biased = not math.isfinite(bias) or (recurs and bias > tolerance)
        verdict = biased if enough or not noisy else None
        figures = norm, bias, math.sqrt(variance / samples), variance, verdict
        cost = float(draw(key)[1][1]), _seconds(functools.partial(draw, key))
        found.append(Diagnosis(label, reference.name, *figures, *cost))
    return found


def _labelled(methods: Iterable[Method] | Mapping[str, Method]) -> dict[str, Estimator]:
    if isinstance(methods, Mapping):
        return {label: resolve(method) for label, method in methods.items()}
    listed = [methods] if isinstance(methods, str | Estimator) else methods
    estimators = list(dict.fromkeys(map(resolve, listed)))
    names = [each.name for each in estimators]
    return {each.name if names.count(each.name) == 1 else repr(each): each for each in estimators}


def _outcomes(variable: Variable) -> int | None:
    """The most that an example has, unless they are classes or bits, which are listed anyway."""
    width, advice = variable.scores.shape[1], "Score a few parts, and fix the rest in decode."
    if variable.bits and width > MAX_ENUMERATED_BITS:
        raise ValueError(
            f"The exact gradient lists every outcome, so diagnose takes at most "
            f"{MAX_ENUMERATED_BITS} bits, not {width}. {advice}"
        )
    if variable.is_vector:
        return None
    for k in (64, _MOST_OUTCOMES):
        best = variable.structure.top_k(variable.shaped(), k + 1, variable.lengths)[1]
        if (most := int(jnp.sum(best > -jnp.inf, axis=1).max())) <= k:
            return max(most, 1)
    raise ValueError(f"The exact gradient lists every outcome, and there are over {k:,}. {advice}")


def _reference(estimator: Estimator, variable: Variable, limit: int | None) -> Estimator:
    if not estimator.sparse:
        # In chunks, so that many outcomes fit in memory.
        return Dense(chunk_size=1024, limit=limit)
    own = isinstance(estimator, SparseMAP) and not isinstance(variable.structure, Categorical)
    return SparseMAP() if own else Sparsemax(limit=limit)


def _dot(a: Any, b: Any) -> Array:
    products = jax.tree.map(lambda x, y: jnp.sum(widen(x) * widen(y)), a, b)
    return jnp.asarray(sum(jax.tree.leaves(products)))


def _unlikely_draws(variable: Variable, limit: int | None) -> float:
    """The expected number of examples whose draw is not their likeliest outcome."""

    @jax.jit
    def count(scores: Array) -> Array:
        own = variable.with_scores(scores)
        if limit is None:
            log_mode = own.log_prob(own.harden(scores)[:, None])[:, 0]
        else:
            log_mode = jax.nn.log_softmax(own.structure.top_k(own.shaped(), limit, own.lengths)[1])[
                :, 0
            ]
        return jnp.sum(jnp.where(own.feasible(), -jnp.expm1(log_mode), 0))

    return float(count(variable.scores))


@jax.jit
def _accumulate(sums: Any, count: Array, grads: Any, exact: Any, direction: Any) -> Any:
    """Welford's update of the error, which keeps a small variance beside a large mean."""
    mean, squares = sums
    error = jax.tree.map(lambda g, e: widen(g) - widen(e), grads, exact)
    change = jax.tree.map(jnp.subtract, error, mean)
    moved = jax.tree.map(lambda m, d: m + d / count, mean, change)
    return (moved, squares + _dot(change, change) * (1 - 1 / count)), _dot(error, direction)


def _errors(draw: Callable[[Array], Any], keys: Array, exact: Any) -> tuple[float, float, bool]:
    """The mean error's length, the total variance, and whether an early error shows again.

    Along the direction of the first half's error, the second half's errors are plain numbers,
    whose mean is zero if the method is unbiased.
    """
    direction = jax.tree.map(lambda x: widen(jnp.zeros_like(x)), exact)
    sums, half, along = (direction, _dot(direction, direction)), len(keys) // 2, []
    for count, key in enumerate(keys, 1):
        sums, projected = _accumulate(sums, float(count), draw(key)[0], exact, direction)
        along.append(float(projected))
        direction = sums[0] if count == half else direction
    later = np.array(along[half:])
    recurs = len(keys) == 1 or later.mean() > 4 * later.std(ddof=1) / math.sqrt(len(later))
    return math.sqrt(_dot(sums[0], sums[0])), float(sums[1]) / max(len(keys) - 1, 1), bool(recurs)


def _seconds(call: Callable[[], Any]) -> float:
    times: list[float] = []
    while len(times) < 5 or (sum(times) < 0.1 and len(times) < 200):
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return statistics.median(times)
