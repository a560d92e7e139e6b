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
from jax import Array

from cvljax._arrays import check_count, epsilon, widen
from cvljax.latent._estimate import estimate, init_state
from cvljax.latent._estimator import Estimator
from cvljax.latent._families import MAX_ENUMERATED_BITS
from cvljax.latent._marginalize import Dense, Marginalizer, SparseMAP, Sparsemax
from cvljax.latent._methods import applicable, check_pairing, resolve
from cvljax.structures import BitVector, Categorical

Method = str | Estimator


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """One estimator's gradient g against the exact gradient g* of its own objective.

    Attributes:
        method: Its label.
        reference: The method that gives g*: `dense` for all that use the softmax or the sigmoid,
            and `sparsemax` or `sparsemap` for the sparse ones.
        norm: |g*|. The next three are relative to it, unless it is zero.
        bias: |mean of g - g*| / |g*|, over the draws.
        standard_error: The bias that noise alone would show, with that many draws.
        variance: The mean of |g - mean of g|^2 / |g*|^2.
        biased: Whether the bias exceeds four standard errors, and rounding.
        calls: Decoder calls per example.
        seconds: The median time of one jitted gradient, with the state's update.
    """

    method: str
    reference: str
    norm: float
    bias: float
    standard_error: float
    variance: float
    biased: bool
    calls: float
    seconds: float


def diagnose(
    encode: Callable[[Any, Any], Array],
    decode: Callable[[Any, Any, Array], Array],
    params: Any,
    inputs: Any,
    methods: Iterable[Method] | Mapping[str, Method] | None = None,
    *,
    structure: Categorical | BitVector = Categorical(),  # noqa: B008 (frozen)
    key: Array,
    features: Array | None = None,
    samples: int = 1000,
    warm_up: int = 300,
) -> list[Diagnosis]:
    """Measure the bias, variance and time of estimators on one batch of your model.

    The gradient is that of the batch's mean loss in all of `params`. To see the encoder's alone,
    close over the decoder's. This function compiles and times, so call it outside `jit`. Show
    the result with `cvljax.report.print_diagnosis` and `plot_diagnosis`.

    Args:
        encode: `(params, inputs) -> scores` of shape `(batch, width)`.
        decode: `(params, one example's inputs, z) -> loss`, like `estimate`'s `fn`.
        params: A pytree of floating-point arrays.
        inputs: A pytree whose leaves have a leading batch axis.
        methods: Names or estimators, or a dictionary of them by label; by default all that apply.
        structure: Classes, or at most 16 bits, since the exact gradient lists every outcome.
        key: Fixes all draws.
        features: What a learned baseline sees; the scores by default.
        samples: The gradients drawn per method.
        warm_up: Steps that train each method's state, such as its baseline, with `params` fixed.
    """
    check_count(samples, "samples", minimum=2)
    check_count(warm_up, "warm_up", minimum=0)
    shape = jax.eval_shape(encode, params, inputs).shape
    if len(shape) != 2:
        raise ValueError(f"encode must return scores of shape (batch, width), not {shape}.")
    if isinstance(structure, BitVector) and shape[1] > MAX_ENUMERATED_BITS:
        raise ValueError(
            f"The exact gradient lists every outcome, so diagnose takes at most "
            f"{MAX_ENUMERATED_BITS} bits, not {shape[1]}. Score a few, and fix the rest in decode."
        )
    chosen = _labelled(applicable(structure, shape[1]) if methods is None else methods)
    for estimator in chosen.values():
        check_pairing(estimator, structure, shape[1])
    params, inputs, features = jax.tree.map(jnp.asarray, (params, inputs, features))
    width = shape[1] if features is None else features.shape[-1]

    @functools.partial(jax.jit, static_argnums=0)
    def gradient(estimator: Estimator, operands: Any, state: Any, key: Array) -> Any:
        params, inputs, features = operands

        def loss(params: Any) -> tuple[Array, Any]:
            fn, scores = functools.partial(decode, params), encode(params, inputs)
            options: Any = {"structure": structure, "features": features}
            result, new = estimate(fn, scores, inputs, estimator, key=key, state=state, **options)
            return jnp.mean(widen(result.loss)), (new, jnp.mean(result.calls))

        return jax.grad(loss, has_aux=True)(params)

    operands, (start, warming, drawing) = (params, inputs, features), jax.random.split(key, 3)
    exact = functools.cache(lambda reference: gradient(reference, operands, (), key)[0])
    tolerance = 1000 * epsilon(jnp.result_type(*jax.tree.leaves(params)))
    found = []
    for label, estimator in chosen.items():
        step = functools.partial(gradient, estimator, operands)
        state, reference = init_state(estimator, start, width), _reference(estimator, structure)
        for own in jax.random.split(warming, warm_up) if state else ():
            state = step(state, own)[1][0]
        draw = functools.partial(step, state)
        noisy = not isinstance(estimator, Marginalizer)
        mean, variance = _moments(draw, jax.random.split(drawing, samples if noisy else 1))
        norm = math.sqrt(_squared(exact(reference)))
        scale = norm or 1.0
        bias = math.sqrt(_squared(jax.tree.map(jnp.subtract, mean, exact(reference)))) / scale
        variance /= scale**2
        error = math.sqrt(variance / samples)
        biased = not bias <= 4 * error + tolerance
        cost = float(draw(key)[1][1]), _seconds(functools.partial(draw, key))
        found.append(Diagnosis(label, reference.name, norm, bias, error, variance, biased, *cost))
    return found


def _labelled(methods: Iterable[Method] | Mapping[str, Method]) -> dict[str, Estimator]:
    if isinstance(methods, Mapping):
        return {label: resolve(method) for label, method in methods.items()}
    listed = [methods] if isinstance(methods, str | Estimator) else methods
    estimators = list(dict.fromkeys(map(resolve, listed)))
    names = [each.name for each in estimators]
    return {each.name if names.count(each.name) == 1 else repr(each): each for each in estimators}


def _reference(estimator: Estimator, structure: Categorical | BitVector) -> Estimator:
    if not estimator.sparse:
        # In chunks, so that many outcomes fit in memory.
        return Dense(chunk_size=1024)
    own = isinstance(estimator, SparseMAP) and isinstance(structure, BitVector)
    return SparseMAP() if own else Sparsemax()


def _dot(a: Any, b: Any) -> Array:
    products = jax.tree.map(lambda x, y: jnp.sum(widen(x) * widen(y)), a, b)
    return jnp.asarray(sum(jax.tree.leaves(products)))


def _squared(tree: Any) -> float:
    return float(_dot(tree, tree))


@jax.jit
def _accumulate(mean: Any, squares: Array, count: Array, grads: Any) -> tuple[Any, Array]:
    """Welford's update, which keeps a small variance beside a large mean."""
    change = jax.tree.map(lambda g, m: widen(g) - m, grads, mean)
    moved = jax.tree.map(lambda m, d: m + d / count, mean, change)
    return moved, squares + _dot(change, change) * (1 - 1 / count)


def _moments(draw: Callable[[Array], Any], keys: Array) -> tuple[Any, float]:
    """The gradient's mean, and its variance summed over the entries."""
    mean, squares = jax.tree.map(widen, draw(keys[0])[0]), jnp.zeros(())
    for count, key in enumerate(keys[1:], 2):
        mean, squares = _accumulate(mean, squares, float(count), draw(key)[0])
    return mean, float(squares) / max(len(keys) - 1, 1)


def _seconds(call: Callable[[], Any]) -> float:
    times: list[float] = []
    while len(times) < 5 or (sum(times) < 0.1 and len(times) < 200):
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return statistics.median(times)
