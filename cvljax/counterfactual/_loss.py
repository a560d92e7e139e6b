"""From a user's model to a pure counterfactual loss."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from cvljax._core.arrays import as_mask, batch_size
from cvljax._core.serializing import serializable
from cvljax._core.sharding import shard_like
from cvljax.counterfactual._objectives import OBJECTIVES
from cvljax.counterfactual._partners import GlobalBatch
from cvljax.counterfactual._posterior import BetaPosterior
from cvljax.counterfactual._problem import (
    Info,
    Objective,
    Posed,
    Prediction,
    Scored,
    complete,
    with_defaults,
)
from cvljax.counterfactual._risk import risk


@serializable("cvljax.counterfactual.State")
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """What the loss carries from step to step. Checkpoint it with the parameters."""

    step: Int[Array, ""]
    posterior: BetaPosterior


class Loss(Protocol):
    def __call__(
        self, params: Any, state: State, key: Array, batch: Any, where: ArrayLike | None = None
    ) -> tuple[Array, tuple[State, Info]]: ...


def init_state(posterior: BetaPosterior | None = None) -> State:
    """The state before the first step; pass a `BetaPosterior` for another prior or window."""
    return State(jnp.zeros((), jnp.int32), BetaPosterior() if posterior is None else posterior)


def _usual_modalities(objective: Objective, inputs: Mapping[str, Any]) -> Sequence[str]:
    if len(inputs) == 1 or (usual := objective.default_modalities) is None:
        return list(inputs)
    if absent := [name for name in usual if name not in inputs]:
        raise ValueError(
            f"{type(objective).__name__} replaces the entry {absent[0]!r}, but encode gives "
            f"{list(inputs)}. Name the one that the model should rely on, with "
            "make_loss(..., modalities=[name])."
        )
    return usual


def _as_scores(targets: ArrayLike, scored: Scored) -> Array:
    if scored.logits is None:
        raise ValueError("With targets, log_prob must return a Prediction that has logits.")
    given, shape = jnp.asarray(targets), scored.logits.shape
    if given.shape == shape[:1] and jnp.issubdtype(given.dtype, jnp.integer):
        given = given[:, None] == jnp.arange(shape[1])[None]
    if given.shape != shape:
        raise ValueError(
            f"targets must give integers {shape[:1]} or scores {shape}, "
            f"not {given.dtype} {given.shape}."
        )
    return given.astype(scored.logits.dtype)


def make_loss(
    encode: Callable[[Any, Any], Mapping[str, Any]],
    log_prob: Callable[..., Prediction | Array],
    objective: Objective | str = "counterfactual",
    *,
    modalities: Sequence[str] | None = None,
    mask: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    axis_name: Hashable | None = None,
    targets: Callable[[Any], ArrayLike] | None = None,
    pass_factual: bool = False,
) -> Loss:
    """Turn a model, cut where its inputs are to be mixed, into a pure training loss.

    The result is `(params, state, key, batch, where=None) -> (loss, (state, info))`, ready
    for `jax.value_and_grad(..., has_aux=True)`. It draws partners from the batch, updates the
    posterior and alternates with ordinary steps. The encoder runs once per call. Every leaf
    of `batch` has a leading batch axis, and `where` is false for rows that are padding.

    Args:
        encode: `(params, batch) -> {modality: embeddings}`.
        log_prob: `(params, inputs, batch) ->` the log-probability `(batch,)` of the batch's
            answers given `inputs`, or a `Prediction`. `Mixup` also calls it with the partners'
            batch, under `vmap`, so what should stay factual, such as a mask, must come from
            `inputs`. Only the factual call gets `params` itself, so only it updates the state of
            a Flax NNX module.
        objective: An `Objective`: `Rival`, `Discount`, `RandImg`, `CSS`, `Counterfactual`,
            `Posterior`, `Mixup`, `ERM` or your own. One of ours may be named in lower case, for its
            defaults.
        modalities: The entries to intervene on. The rest pass through. The default is all, but
            "image" for `Rival`, `Discount` and `RandImg`, which look for a shortcut in the rest.
        mask: `inputs -> {modality: real positions}`, for padded sequences or regions. It
            becomes `intervene`'s `partner_mask`.
        axis_name: The device axis under `pmap` or `shard_map`. Give every device the same
            key. Partners then come from the global batch and the loss is the global mean, so
            the number of devices changes nothing but rounding.
        targets: `batch ->` the observed answers, as integers `(batch,)` or as scores
            `(batch, answers)` in [0, 1], for objectives that change them, as `CSS` does.
        pass_factual: Whether `log_prob` takes the keyword `factual`, a Python bool. It is true
            in the one call on the unchanged inputs, which precedes the others.

    Examples:
        >>> def encode(w, batch):
        ...     return {"image": batch["x"]}
        >>> def log_prob(w, inputs, batch):
        ...     return jax.nn.log_sigmoid(batch["y"] * (inputs["image"] @ w))
        >>> loss = jax.grad(make_loss(encode, log_prob), has_aux=True)
        >>> batch = {"x": jnp.eye(2), "y": jnp.array([1.0, -1.0])}
        >>> grads, (state, info) = loss(jnp.zeros(2), init_state(), jax.random.key(0), batch)
        >>> grads.tolist()
        [-0.25, 0.25]
    """
    chosen = OBJECTIVES.get(objective) if isinstance(objective, str) else objective
    if not isinstance(chosen, Objective):
        raise ValueError(
            f"objective must be one of {', '.join(OBJECTIVES)}, or an instance of a subclass of "
            f"Objective, not {objective!r}."
        )

    def predict(params: Any, inputs: dict[str, Any], batch: Any, factual: bool) -> Any:
        return log_prob(params, inputs, batch, **({"factual": factual} if pass_factual else {}))

    def loss(
        params: Any, state: State, key: Array, batch: Any, where: ArrayLike | None = None
    ) -> tuple[Array, tuple[State, Info]]:
        batch = jax.tree.map(jnp.asarray, batch)
        size = batch_size(batch, "batch")
        real = as_mask(True if where is None else where, (size,), "where")
        batch, real = shard_like((batch, real), (batch, real))
        rows = GlobalBatch(real, axis_name)
        if where is not None:
            batch = rows.overwrite_padding(batch)
        encoded = encode(params, batch)
        if not isinstance(encoded, Mapping):
            raise ValueError("encode must return a dictionary with one entry per modality.")
        inputs = dict(encoded)
        names = list(_usual_modalities(chosen, inputs) if modalities is None else modalities)
        if not names or set(names) - set(inputs):
            raise ValueError(f"modalities must be some of {list(inputs)}, not {modalities!r}.")
        masks = {} if mask is None else mask(inputs)
        if set(masks) - set(inputs):
            raise ValueError(f"mask gives {list(masks)}, but encode gives {list(inputs)}.")

        # A Flax module may change itself when called. The further passes each get a copy from
        # before the factual one, so they repeat its dropout and leave its statistics alone.
        leaves, structure = jax.tree.flatten(params)

        def model(inputs: dict[str, Any], batch: Any) -> Scored:
            return complete(
                predict(jax.tree.unflatten(structure, leaves), inputs, batch, False), size
            )

        scored = complete(predict(params, inputs, batch, True), size)
        posterior = state.posterior.update(scored.correct, where=rows.real, axis_name=axis_name)
        problem = Posed(
            batch=batch,
            inputs=inputs,
            factual={name: inputs[name] for name in names},
            masks=dict(masks),
            prediction=scored,
            targets=None if targets is None else _as_scores(targets(batch), scored),
            posterior=posterior,
            step=state.step,
            _model=model,
            _rows=rows,
        )
        terms = chosen.terms(problem, key)
        losses, weights, u = with_defaults(terms, problem)
        info = Info(
            jnp.where(rows.real, losses * weights, 0), weights, u, scored.correct, scored.aux
        )
        value = risk(losses, weights, where=rows.real, axis_name=axis_name)
        return value, (State(state.step + 1, terms.posterior or posterior), info)

    return loss
