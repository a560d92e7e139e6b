"""The Beta posterior over the strength of an intervention."""

import dataclasses
import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from cvljax._core.arrays import as_float, as_mask, widen
from cvljax._core.serializing import serializable


@serializable("cvljax.counterfactual.BetaPosterior")
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BetaPosterior:
    """Beta(alpha + correct, beta + wrong): the better the model, the gentler the draws of u.

    Counts over a whole data set would shrink it to a point, so after each update they are
    scaled down to total at most `window`. It is a pytree whose leaves are the two counts.

    Attributes:
        alpha: The prior's pseudo-count of correct answers.
        beta: The prior's pseudo-count of wrong answers.
        window: The most that the counts may total; `math.inf` gives the printed formula.
        correct: The count of correct answers.
        wrong: The count of wrong answers.

    Examples:
        >>> posterior = BetaPosterior(1.0, 1.0).update(jnp.array([True, True]))
        >>> float(posterior.mean)
        0.75
    """

    alpha: float = dataclasses.field(default=0.1, metadata={"static": True})
    beta: float = dataclasses.field(default=0.1, metadata={"static": True})
    window: float = dataclasses.field(default=10.0, metadata={"static": True})
    correct: Float[Array, ""] = dataclasses.field(default_factory=lambda: jnp.zeros((), "float32"))
    wrong: Float[Array, ""] = dataclasses.field(default_factory=lambda: jnp.zeros((), "float32"))

    def __post_init__(self) -> None:
        for name in ("alpha", "beta", "window"):
            if not getattr(self, name) > 0:
                raise ValueError(f"{name} must be positive, not {getattr(self, name)}.")

    @property
    def mean(self) -> Float[Array, ""]:
        return (self.alpha + self.correct) / (self.alpha + self.beta + self.correct + self.wrong)

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Float[Array, "..."]:
        """Independent draws of u."""
        counts = jnp.stack([self.alpha + self.correct, self.beta + self.wrong])
        # A ratio of gamma draws, as in `jax.random.beta`, which compiles the sampler twice.
        logs = jax.random.loggamma(key, counts, (*shape, 2), counts.dtype)
        return jax.nn.sigmoid(logs[..., 0] - logs[..., 1])

    def update(
        self,
        correct: ArrayLike,
        *,
        where: Bool[ArrayLike, "..."] | None = None,
        axis_name: Hashable | None = None,
    ) -> "BetaPosterior":
        """Count a batch of predictions.

        Args:
            correct: Whether each prediction was right, or its credit in [0, 1].
            where: False for padding.
            axis_name: The device axis to count over, under `pmap` or `shard_map`.
        """
        credit = lax.stop_gradient(widen(as_float(correct, "correct")))
        real = as_mask(True if where is None else where, credit.shape, "where")
        counts = jnp.stack([jnp.sum(credit, where=real), jnp.sum(1 - credit, where=real)])
        if axis_name is not None:
            counts = lax.psum(counts, axis_name)
        counts = counts.astype(self.correct.dtype) + jnp.stack([self.correct, self.wrong])
        if math.isfinite(self.window):
            counts *= self.window / jnp.maximum(counts.sum(), self.window)
        return dataclasses.replace(self, correct=counts[0], wrong=counts[1])
