"""Eq. 3: the ascent towards the smallest intervention that changes the answer."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from cvljax._core.arrays import check_count, check_range, widen
from cvljax._core.serializing import serializable
from cvljax._core.tracing import hoist, vary, varying_axes
from cvljax.counterfactual._intervene import Modalities, check_inputs, mix


@serializable("cvljax.counterfactual.SearchResult")
class SearchResult(NamedTuple):
    """Where the ascent ended. Neither field carries a gradient."""

    u: dict[str, Float[Array, "batch"]]
    log_prob: Float[Array, "batch"]
    """The observed answers' log-probability at `u`. Under `jit` it is free when unused."""


def search(
    log_prob: Callable[[dict[str, Any]], Float[Array, "batch"]],
    factual: Modalities,
    partner: Modalities,
    u: Mapping[str, ArrayLike],
    *,
    lam: float = 1.0,
    lr: float = 0.01,
    steps: int = 10,
    partner_mask: Modalities | None = None,
    unroll: int | bool | Literal["cpu"] = 1,
) -> SearchResult:
    r"""Look for a small intervention that makes the observed answer unlikely (Eq. 3).

    $$\max_{u \in [0, 1]} \|u\|^2 - \lambda \log p(a \mid \tilde q, \tilde v)$$

    It takes exactly `steps` plain ascent steps from `u`, clipping after each. It
    differentiates the mix without Eq. 2's threshold, so it can leave u = 1. Each example's
    ascent is its own, whatever the batch size, provided that `log_prob` treats examples
    separately (freeze any batch statistics). No parameter gradients are taken.

    Args:
        log_prob: Maps inputs shaped like `factual` to the log-probability `(batch,)` of the
            observed answers. It may close over parameters.
        factual: As in `intervene`.
        partner: As in `intervene`.
        u: The starting point, as in `intervene`.
        lam: The weight of changing the answer against keeping the input.
        lr: The ascent's constant rate.
        steps: The number of steps.
        partner_mask: As in `intervene`.
        unroll: Steps per turn of the loop, or `True` for no loop. On a CPU, convolutions can
            be several times faster outside a loop, so `"cpu"` has none there and loops elsewhere.

    Examples:
        >>> x, other = {"image": jnp.array([[8.0]])}, {"image": jnp.array([[0.0]])}
        >>> start = {"image": jnp.ones(1)}
        >>> found = search(lambda x: x["image"][:, 0] - 8, x, other, start, lr=0.125, steps=1)
        >>> found.u["image"].tolist()
        [0.25]
    """
    check_count(steps, "steps", minimum=0)
    check_range(lam, "lam", 0)
    check_range(lr, "lr", 0)
    factual, partner, start, masks = check_inputs(factual, partner, u, partner_mask)
    shape = next(iter(start.values())).shape

    def at(u: dict[str, Array]) -> Array:
        values = log_prob(mix(factual, partner, u, masks))
        if getattr(values, "shape", None) != shape:
            found = getattr(values, "shape", type(values).__name__)
            raise ValueError(f"log_prob must return an array of shape {shape}, not {found}.")
        return values

    # Cutting the closure off, not just the result, keeps an outer grad out of the loop.
    wide = jax.tree.map(widen, start)
    model = hoist(at, wide, varying_axes((lam, lr)))
    consts = [lax.stop_gradient(c) for c in model.consts]
    lam, lr = lax.stop_gradient((lam, lr))

    def ascend(u: dict[str, Array], _: None) -> tuple[dict[str, Array], None]:
        slopes = jax.grad(lambda u: jnp.sum(widen(model.call(consts, u))))(u)
        moved = {key: u[key] + lr * (2 * u[key] - lam * slopes[key]) for key in u}
        return {key: jnp.clip(moved[key], 0, 1).astype(u[key].dtype) for key in u}, None

    # A start that is the same on every device must still get each device's own slopes.
    found = vary(lax.stop_gradient(wide), model.axes)

    def climb(unroll: int | bool, u: dict[str, Array]) -> dict[str, Array]:
        return lax.scan(ascend, u, length=steps, unroll=unroll)[0]

    if unroll == "cpu":
        # The model was traced once, above, and JAX keeps its trace of `ascend` for both loops.
        written_out, looped = functools.partial(climb, True), functools.partial(climb, 1)
        found = lax.platform_dependent(found, cpu=written_out, default=looped)
    else:
        found = climb(unroll, found)
    return SearchResult(
        {key: found[key].astype(start[key].dtype) for key in start}, model.call(consts, found)
    )
