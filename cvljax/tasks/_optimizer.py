"""The optimiser, for the tasks whose papers each chose another."""

import dataclasses
import functools
import math
from typing import Any, Literal

import jax
import optax

from cvljax.train import Task
from cvljax.train._task import require_positive, require_range


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Task):
    algorithm: Literal["adam", "adamax", "adagrad", "momentum", "sgd"] = "adam"
    """The optimiser. momentum is SGD with a momentum of 0.9."""
    final_rate_share: float = 0.02
    """The learning rate falls along a cosine to this share of itself; 1 keeps it constant."""
    warm_steps: int = 0
    """The steps over which the learning rate rises from a fifth of itself."""
    rate_drops: tuple[int, ...] = ()
    """The steps at which the learning rate falls to a tenth. A step may be repeated."""
    weight_decay: float = 0.0
    """On the matrices. It is decoupled for adam and adamax, and an L2 penalty for the others."""
    max_gradient_norm: float = 5.0
    """Longer gradients are scaled down to this; inf for no limit."""


def check_optimizer(task: OptimizerSettings) -> None:
    if task.max_gradient_norm != math.inf:
        require_positive(task, "max_gradient_norm")
    require_range(task, 0, math.inf, "final_rate_share", "weight_decay", "warm_steps")


def learning_rate(task: OptimizerSettings, step: Any) -> Any:
    cosine = optax.cosine_decay_schedule(task.learning_rate, task.steps, task.final_rate_share)
    warm = optax.linear_schedule(0.2 if task.warm_steps else 1, 1, task.warm_steps or 1)
    drops = {at: 0.1 ** task.rate_drops.count(at) for at in task.rate_drops}
    return cosine(step) * warm(step) * optax.piecewise_constant_schedule(1.0, drops)(step)


def make_optimizer(task: OptimizerSettings) -> optax.GradientTransformation:
    scale = {
        "adam": optax.scale_by_adam(),
        "adamax": optax.scale_by_adamax(),
        "adagrad": optax.scale_by_rss(0.0, 1e-10),
        "momentum": optax.trace(0.9),
        "sgd": optax.identity(),
    }[task.algorithm]
    decay = optax.add_decayed_weights(
        task.weight_decay, lambda params: jax.tree.map(lambda x: x.ndim > 1, params)
    )
    parts = (scale, decay) if task.algorithm.startswith("adam") else (decay, scale)
    rate = optax.scale_by_learning_rate(functools.partial(learning_rate, task))
    # Checkpoints name the optimiser's state by its place in these chains.
    return optax.chain(optax.clip_by_global_norm(task.max_gradient_norm), optax.chain(*parts, rate))
