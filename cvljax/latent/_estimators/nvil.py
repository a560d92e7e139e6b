"""NVIL: a score-function estimator whose baseline is a network of its own."""

import dataclasses
import itertools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvljax._core.arrays import as_float, check_count, check_positive
from cvljax._core.serializing import serializable
from cvljax._core.sharding import shard_like
from cvljax._core.tracing import vary, varying_axes
from cvljax.latent._estimators.estimator import Estimate, Sampler, sampled
from cvljax.latent._estimators.score_function import with_score
from cvljax.latent._problem import Problem

Layers = tuple[tuple[Array, Array], ...]


@serializable("cvljax.latent.Baseline")
class Baseline(NamedTuple):
    """The network and Adam's moments. In the state, they leave the user's optimiser as it is."""

    steps: Array
    layers: Layers
    first: Layers
    second: Layers

    def after(self, grads: Layers, rate: float) -> "Baseline":
        steps = self.steps + 1
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, self.first, grads)
        second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, self.second, grads)
        one, two = (1 - decay ** steps.astype(jnp.float32) for decay in (0.9, 0.999))

        def move(w: Array, m: Array, v: Array) -> Array:
            return w - (rate / one) * m / (jnp.sqrt(v / two) + 1e-8)

        return Baseline(steps, jax.tree.map(move, self.layers, first, second), first, second)


# Run eagerly, the derivative of `relu` would look for the devices of a sharded batch in vain.
@jax.jit
def _predict(layers: Layers, x: Array) -> Array:
    for index, (kernel, bias) in enumerate(layers):
        x = jnp.matmul(jax.nn.relu(x) if index else x, kernel, precision="highest") + bias[None]
    return x[:, 0]


@dataclasses.dataclass(frozen=True)
class NVIL(Sampler):
    """`SFE` with a baseline that is learned from `features` (Mnih and Gregor, 2014). One call.

    The baseline is a ReLU network. It lives in the state, and takes one step of Adam on its
    squared error in each call. As in Correia et al. (2020), the variance is not normalised.

    Attributes:
        hidden: The widths of its hidden layers.
        learning_rate: Its own rate.
    """

    name: ClassVar[str] = "nvil"

    hidden: tuple[int, ...] = (512, 512, 512)
    learning_rate: float = 1e-3

    def __post_init__(self) -> None:
        object.__setattr__(self, "hidden", tuple(self.hidden))
        for width in self.hidden:
            check_count(width, "Each of hidden")
        check_positive(self.learning_rate, "learning_rate")

    def _init(self, key: Array, features: int) -> Baseline:
        shapes = list(itertools.pairwise([features, *self.hidden, 1]))
        draw = jax.nn.initializers.lecun_uniform()
        layers = tuple(
            (draw(own, shape, jnp.float32), jnp.zeros(shape[1], jnp.float32))
            for own, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True)
        )
        first, second = (jax.tree.map(jnp.zeros_like, layers) for _ in range(2))
        return Baseline(jnp.zeros((), jnp.int32), layers, first, second)

    def _train(self, problem: Problem, state: Any) -> tuple[Estimate, Baseline]:
        x = _features(problem, len(state.layers[0][0]))
        # Marked as varying, the gradient is this device's alone, whichever way it is mapped.
        layers = vary(shard_like(lax.stop_gradient(state.layers), x, rank=0), varying_axes(x))
        baseline, pull_back = jax.vjp(lambda layers: _predict(layers, x), layers)
        z = problem.sample()
        result = sampled(problem, with_score(problem, z, problem.call_each(z), baseline[:, None]))

        counted = problem.counted(result.loss)
        error = jnp.where(counted, baseline - lax.stop_gradient(result.loss), 0)
        count = problem.total(jnp.sum(counted))
        seed = (2 * error / jnp.maximum(count, 1)).astype(baseline.dtype)
        moved = state.after(problem.total(pull_back(seed))[0], self.learning_rate)
        return result, jax.tree.map(lambda new, old: jnp.where(count > 0, new, old), moved, state)


def _features(problem: Problem, width: int) -> Array:
    if problem.features is None:
        # Not the scores themselves: a mask of -1e9 would swamp the baseline.
        given = problem.variable.soften(problem.scores, jnp.ones((), problem.scores.dtype))
    else:
        given = as_float(problem.features, "features")
    expected = (problem.scores.shape[0], width)
    if given.shape != expected:
        name = (
            "scores, which gives the default features," if problem.features is None else "features"
        )
        raise ValueError(
            f"{name} has shape {given.shape}, but the batch and the width given to init_state "
            f"make {expected}."
        )
    x = lax.stop_gradient(given).astype(jnp.float32)
    return jnp.where(problem.real[:, None] & jnp.isfinite(x), x, 0)
