"""The protocol of objectives: what one sees of the user's model and batch, and what it returns."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from cvljax._core.arrays import check_count, is_float
from cvljax._core.serializing import serializable
from cvljax.counterfactual._distance import as_rows
from cvljax.counterfactual._intervene import fill_padding, without_padding
from cvljax.counterfactual._partners import GlobalBatch
from cvljax.counterfactual._posterior import BetaPosterior


@serializable("cvljax.counterfactual.Prediction")
class Prediction(NamedTuple):
    """What `make_loss`'s `log_prob` may return in place of a bare array."""

    log_prob: Float[Array, "batch"]
    """The log-probability of each observed answer."""
    loss: Float[Array, "batch"] | None = None
    """The training loss; `-log_prob` by default."""
    correct: Array | None = None
    """Whether the likeliest answer is right, or its credit in [0, 1], for the posterior.
    By default an answer counts as right when its probability exceeds one half."""
    aux: Any = None
    """Anything else. That of the factual inputs comes back as `info.aux`."""
    logits: Float[Array, "batch answers"] | None = None
    """The scores of all answers, for `Rival`, `Discount` and `CSS`."""
    sigmoid: bool = False
    """Whether `loss` is a sum of binary cross-entropies on those scores, not a softmax's."""


class Scored(NamedTuple):
    """A `Prediction` with its defaults filled in."""

    log_prob: Array
    loss: Array
    correct: Array
    aux: Any
    logits: Array | None
    sigmoid: bool


def complete(output: Prediction | Array, batch: int) -> Scored:
    given = output if isinstance(output, Prediction) else Prediction(output)
    log_prob, loss, correct, aux, logits, sigmoid = given
    if logits is not None and (jnp.ndim(logits) != 2 or len(logits) != batch):
        raise ValueError(f"logits must have shape ({batch}, answers), not {jnp.shape(logits)}.")
    for name, value in {"log_prob": log_prob, "loss": loss, "correct": correct}.items():
        shape = getattr(value, "shape", type(value).__name__)
        if shape != (batch,) and (value is not None or name == "log_prob"):
            raise ValueError(f"{name} must be one value per example, ({batch},), not {shape}.")
    return Scored(
        log_prob,
        -log_prob if loss is None else loss,
        jnp.exp(log_prob) > 0.5 if correct is None else correct,
        aux,
        logits,
        sigmoid and logits is not None,
    )


@serializable("cvljax.counterfactual.Info")
class Info(NamedTuple):
    """One step's diagnostics, for this device's examples."""

    losses: Float[Array, "batch"]
    """Each example's weighted loss, zero for padding. The loss is their mean."""
    weights: Float[Array, "batch"]
    """Eq. 4's weights; ones on an ordinary step, and for objectives that have none."""
    u: dict[str, Float[Array, "batch"]]
    """The interventions, as a mean over partners; ones on an ordinary step."""
    correct: Array
    """The predictions on the factual inputs that the posterior counted."""
    aux: Any
    """`Prediction.aux` on the factual inputs."""


class Terms(NamedTuple):
    """An objective's answer. The loss is the mean of `losses * weights` over the real rows."""

    losses: Float[Array, "batch"]
    weights: Float[Array, "batch"] | None = None
    """Ones by default. Gradients flow through them unless the objective stops them."""
    u: dict[str, Float[Array, "batch"]] | None = None
    """How much of each modality was kept, for `Info.u`; ones by default."""
    posterior: BetaPosterior | None = None
    """For an objective that counts something else; `Problem.posterior` by default."""


@dataclasses.dataclass(frozen=True, init=False)
class Problem:
    """What `make_loss` gives an objective: one step's model and data, with the encoder run.

    Arrays hold this device's rows. Rows of padding are copies of a real one, and are left out of
    the loss. Indices count the rows of the global batch, so an objective that takes its keys and
    partners from here gives the same loss on any number of devices.
    """

    batch: Any
    inputs: dict[str, Any]
    """All that `encode` gave."""
    factual: dict[str, Any]
    """The entries of `inputs` to intervene on."""
    masks: dict[str, Any]
    """The real positions of any entries of `inputs`."""
    prediction: Scored
    """The model's `Prediction` on the factual inputs, with its defaults filled in."""
    targets: Float[Array, "batch answers"] | None
    """Each answer's score, if `make_loss` was given `targets`."""
    posterior: BetaPosterior
    """With this step's predictions counted."""
    step: Int[Array, ""]
    """The number of earlier steps."""
    _model: Callable[[dict[str, Any], Any], Scored]
    _rows: GlobalBatch

    def score(self, changed: Mapping[str, Any], batch: Any = None) -> Scored:
        """The model's `Prediction` with these entries of `inputs` replaced.

        It is for the observed answers, or for those of another `batch`. Gradients reach the
        parameters, and the call changes no state of a Flax module.
        """
        if unknown := set(changed) - set(self.inputs):
            raise ValueError(f"changed has {list(unknown)}, but encode gives {list(self.inputs)}.")
        return self._model({**self.inputs, **changed}, self.batch if batch is None else batch)

    def keys(self, key: Array) -> Array:
        """One random key per example, to be used under `jax.vmap`."""
        return self._rows.keys(key)

    def draw_partners(self, key: Array, count: int | None = None, *, similar: int = 0) -> Array:
        """The index of another real example for each one, or its own if it is alone.

        Args:
            key: A random key.
            count: With it the result has shape `(count, batch)`, and without it `(batch,)`.
            similar: So many of them, the first, are likeliest to be near the example in the
                entries that are not intervened on, such as the question. The rest are uniform.
        """
        check_count(similar, "similar", minimum=0)
        if count is None and not similar:
            return self._rows.draw_partners(key)
        if count is None:
            return self.draw_partners(key, 1, similar=similar)[0]
        check_count(count, "count", minimum=max(similar, 1))
        kept = [
            without_padding(name, entry, self.masks.get(name))
            for name, entry in self.inputs.items()
            if name not in self.factual
        ]
        similar *= any(map(is_float, jax.tree.leaves(kept)))
        keys = jax.random.split(key, count)
        index = jax.vmap(self._rows.draw_partners)(keys[similar:])
        if not similar:
            return index
        rows = as_rows(lax.stop_gradient(kept), "inputs")
        return jnp.concatenate([self._rows.draw_similar(keys[0], rows, similar), index])

    def take(self, tree: Any, index: Int[Array, "batch"]) -> Any:
        """The partners' rows of any pytree with a leading batch axis, from whichever device."""
        return self._rows.take(tree, index)

    def partners(self, index: Array | Mapping[str, Array]) -> tuple[dict[str, Any], dict[str, Any]]:
        """`intervene`'s `partner` and `partner_mask`, at one index or one for each modality."""
        at = index if isinstance(index, Mapping) else dict.fromkeys(self.factual, index)
        return (
            {name: self.take(entry, at[name]) for name, entry in self.factual.items()},
            {n: self.take(self.masks[n], at[n]) for n in self.factual if n in self.masks},
        )

    def replacements(self, index: Array | Mapping[str, Array]) -> dict[str, Any]:
        """Partners to stand in for `factual`, with real positions repeated over their padding."""
        partner, masks = self.partners(index)
        return {name: fill_padding(name, x, masks.get(name)) for name, x in partner.items()}


@dataclasses.dataclass(frozen=True)
class Posed(Problem):
    """A `Problem` with a constructor, which is thereby not public."""


def with_defaults(terms: Terms, problem: Problem) -> tuple[Array, Array, dict[str, Array]]:
    if not isinstance(terms, Terms):
        raise ValueError(f"An objective must return Terms, not {type(terms).__name__}.")
    ones = jnp.ones_like(problem.prediction.log_prob)
    weights = ones if terms.weights is None else terms.weights
    for name, value in {"losses": terms.losses, "weights": weights}.items():
        if (shape := jnp.shape(value)) != ones.shape:
            raise ValueError(f"{name} must be one value per example, {ones.shape}, not {shape}.")
    return (
        terms.losses,
        weights,
        dict.fromkeys(problem.factual, ones) if terms.u is None else terms.u,
    )


class Objective(abc.ABC):
    """What `make_loss` trains with. Subclass it as a frozen dataclass, and write `terms`.

    Examples:
        >>> class Swap(Objective):
        ...     def terms(self, problem, key):
        ...         other = problem.score(problem.replacements(problem.draw_partners(key)))
        ...         return Terms(problem.prediction.loss + jnp.exp(other.log_prob))
    """

    default_modalities: ClassVar[tuple[str, ...] | None] = None
    """The entries to intervene on if `encode` gives several and `make_loss` names none; all of
    them by default."""

    @abc.abstractmethod
    def terms(self, problem: Problem, key: Array) -> Terms:
        """Each example's loss. It is traced, and `key` is the same on every device."""

    def metrics(self, info: Info, step: Array) -> dict[str, Any]:
        """What a task logs about this step: arrays `(batch,)`, or pairs `(array, counted)`."""
        return {}
