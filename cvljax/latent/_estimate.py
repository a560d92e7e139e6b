"""One interface to every estimator."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from cvljax._core.arrays import check_count
from cvljax.latent._estimators.estimator import Estimate, Estimator
from cvljax.latent._estimators.methods import check_pairing, resolve
from cvljax.latent._problem import make_problem
from cvljax.simplex import entmax_loss, sparsemax_loss
from cvljax.structures import Categorical, Structure


def init_state(method: str | Estimator, key: Array, features: int) -> Any:
    """The state for the first call of `estimate`: a pytree, empty if the method needs none.

    Args:
        method: The one that `estimate` will get.
        key: Draws the weights of a learned baseline.
        features: The width of `estimate`'s `features`, or one example's number of scores.
    """
    check_count(features, "features")
    return resolve(method)._init(key, features)


def estimate(
    fn: Callable[[Any, Array], Any],
    scores: Any,
    inputs: Any,
    method: str | Estimator = "sparsemax",
    *,
    structure: Structure = Categorical(),  # noqa: B008 (frozen)
    lengths: Any = None,
    key: Array | None = None,
    state: Any = (),
    features: Float[ArrayLike, "batch features"] | None = None,
    where: Bool[ArrayLike, " batch"] | None = None,
    axis_name: Hashable | None = None,
    training: bool = True,
    has_aux: bool = False,
) -> tuple[Estimate, Any]:
    r"""The expected loss over a discrete latent variable, with the gradient of any estimator.

    $$L_i = \sum_z p(z \mid s_i)\, \mathrm{fn}(x_i, z)$$

    Differentiate `result.loss` as usual. Gradients reach `scores`, `inputs` and whatever `fn`
    closes over. Only `method` differs between an exact sparse sum and a sampling estimator.

    Args:
        fn: The loss of one example's inputs and one outcome. The outcome is floating-point
            indicators, such as one-hot, which `gumbel` relaxes: use `z @ table`, not an index.
            Accelerators round a product's inputs, unless it has `precision="highest"`.
            It must change no state, and take any random key from `inputs`.
        scores: The structure's, with one batch axis; `-inf` forbids a part.
        inputs: A pytree whose leaves have a leading batch axis, or `None`.
        method: A name in `METHODS`, or an instance with other settings, like `KSparsemax(k=4)`.
        structure: Any structure. If the method does not apply to it, the error names those that do.
        lengths: The real size of each padded example.
        key: For methods that sample: a new key each step, or one key per example. With the
            latter, an example's draw does not depend on its batch or its device.
        state: From `init_state`, and then from the previous call.
        features: What a learned baseline sees of each example; by default the probabilities.
        where: False for the examples that are padding. They give zeros, and leave no trace.
            `fn` gets a real example in their place, so the devices together must have one.
        axis_name: The device axis under `pmap` or `shard_map`. It keeps the state equal on all
            devices, and gives each its own draws from a shared key.
        training: If false, nothing is relaxed, so the value is unbiased for every method. Then
            `state` is not needed, and `loss` has no gradient.
        has_aux: Whether `fn` returns `(loss, aux)`, with `aux` a pytree of metrics.

    Returns:
        The `Estimate`, and the next state.

    Examples:
        >>> losses, scores = jnp.array([[2.0, 4.0, 9.0]]), jnp.array([[1.0, 0.5, -1.0]])
        >>> result, _ = estimate(lambda x, z: x @ z, scores, losses, "sparsemax")
        >>> result.loss.tolist(), result.calls.tolist()
        ([2.5], [2])

    References:
        Correia et al. (2020), Efficient Marginalization of Discrete and Structured Latent
        Variables via Sparsity, arXiv:2007.01919.
    """
    estimator = resolve(method)

    def with_aux(x: Any, z: Array) -> Any:
        value = fn(x, z)
        if has_aux and not (isinstance(value, tuple) and len(value) == 2):
            raise ValueError("With has_aux=True, fn must return a pair (loss, aux).")
        return value if has_aux else (value, None)

    options: Any = {"features": features, "where": where, "axis_name": axis_name}
    problem = make_problem(with_aux, scores, inputs, structure, key, lengths=lengths, **options)
    check_pairing(estimator, problem.variable)
    if training:
        _check_state(estimator, state)
        found, state = estimator._train(problem, state)
    else:
        found = jax.lax.stop_gradient(estimator._evaluate(problem))

    loss, aux = jax.tree.map(problem.finish, (found.loss, found.aux), problem.returned())
    calls = jnp.where(problem.real, found.calls, 0).astype(jnp.int32)
    exact = found.exact & problem.real & ~problem.bad
    return Estimate(loss, aux, problem.finish(found.entropy), calls, exact), state


def _check_state(estimator: Estimator, state: Any) -> None:
    expected = jax.eval_shape(lambda: estimator._init(jax.random.key(0), 1))
    if expected and len({jax.tree.structure(each) for each in (state, expected)}) > 1:
        raise ValueError(
            f"{estimator.name} needs its own state. Start it with init_state and the same "
            "method, and pass each call the state that the last one returned."
        )


def label_loss(
    scores: Float[ArrayLike, "*batch K"],
    labels: Int[ArrayLike, "*batch"],
    method: str | Estimator = "sparsemax",
) -> Float[Array, "*batch"]:
    """The loss for examples whose class is known, to suit the method's distribution.

    It is `sparsemax_loss` for a sparse method, and the cross-entropy for the others. A negative
    label is ignored. It is for classes, not for bits.

    Examples:
        >>> [round(float(label_loss(jnp.zeros(2), 0, m)), 2) for m in ("sparsemax", "sfe")]
        [0.25, 0.69]
    """
    if np.shape(labels) != np.shape(scores)[:-1]:
        raise ValueError(
            f"labels must be one class per row, of shape {np.shape(scores)[:-1]}, not "
            f"{np.shape(labels)}."
        )
    if resolve(method).sparse:
        return sparsemax_loss(scores, labels)
    return entmax_loss(scores, labels, alpha=1.0)
