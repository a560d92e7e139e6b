"""A mixture of experts that runs each token through only the experts it has weight on."""

from collections.abc import Callable
from typing import Literal, NamedTuple, overload

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from cvljax._core.arrays import as_float, as_mask, check_count, check_range, widen
from cvljax._core.serializing import serializable
from cvljax.latent import expectation
from cvljax.simplex import entmax, sparsemax
from cvljax.solvers import k_sparsemax

_ROUTERS = ("sparsemax", "entmax", "k_sparsemax")


@serializable("cvljax.nn.Routing")
class Routing(NamedTuple):
    """Where `SparseExperts` sent its tokens. Padding counts in none of these.

    Attributes:
        probs: Each token's weight on each expert.
        support_size: The number of experts that each token ran through.
        load: Each expert's share of all (token, expert) pairs.
        balance_loss: The number of experts times the sum of `load` times the mean softmax of the
            router's scores (Fedus et al., 2022). It is 1 for an even load; add about 0.01 of it to
            the loss. Through the softmax it also reaches an expert that no token uses.
    """

    probs: Float[Array, "*batch experts"]
    support_size: Int[Array, "*batch"]
    load: Float[Array, " experts"]
    balance_loss: Float[Array, ""]


class SparseExperts(nnx.Module):
    """Two-layer networks, mixed by a sparse router, in place of a Transformer's feed-forward layer.

    The output and its gradients are those of the dense mixture, and the cost follows the number of
    experts with non-zero weight. No token is dropped, and there is no capacity to set.

    Args:
        in_features: The width of the tokens, and of the output.
        hidden_features: The width inside each expert.
        num_experts: Their number.
        router: "sparsemax" lets each token choose how many experts it uses, "entmax" gives it
            more, and "k_sparsemax" at most `k`. Or a function from scores to weights, such as
            `functools.partial(cvljax.sparse_top_k, k=2)`.
        alpha: For "entmax".
        k: For "k_sparsemax".
        activation: Between each expert's two layers.
        dtype: What the experts compute in; by default that of the input and the parameters. The
            router computes in at least float32.
        param_dtype: That of the parameters.
        rngs: For the initial parameters.

    Examples:
        >>> layer = SparseExperts(16, 32, 8, rngs=nnx.Rngs(0))
        >>> y, routing = jax.eval_shape(lambda x: layer(x, has_aux=True), jnp.ones((3, 5, 16)))
        >>> y.shape, routing.support_size.shape
        ((3, 5, 16), (3, 5))
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        num_experts: int,
        *,
        router: Literal["sparsemax", "entmax", "k_sparsemax"]
        | Callable[[Array], Array] = "sparsemax",
        alpha: float = 1.5,
        k: int = 2,
        activation: Callable[[Array], Array] = jax.nn.gelu,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        if router not in _ROUTERS and not callable(router):
            raise ValueError(f"router must be one of {_ROUTERS} or a function, not {router!r}.")
        check_count(in_features, "in_features")
        check_count(hidden_features, "hidden_features")
        check_count(num_experts, "num_experts")
        check_count(k, "k")
        check_range(alpha, "alpha", 1)
        self.router, self.alpha, self.k = router, alpha, k
        self.activation, self.dtype = activation, dtype

        def kernel(*shape: int) -> nnx.Param[Array]:
            draw = jax.nn.initializers.lecun_normal(batch_axis=tuple(range(len(shape) - 2)))
            return nnx.Param(draw(rngs.params(), shape, param_dtype))

        self.router_kernel = kernel(in_features, num_experts)
        self.in_kernel = kernel(num_experts, in_features, hidden_features)
        self.in_bias = nnx.Param(jnp.zeros((num_experts, hidden_features), param_dtype))
        self.out_kernel = kernel(num_experts, hidden_features, in_features)
        self.out_bias = nnx.Param(jnp.zeros((num_experts, in_features), param_dtype))

    @overload
    def __call__(
        self, x: ArrayLike, mask: ArrayLike | None = None, *, has_aux: Literal[False] = False
    ) -> Array: ...

    @overload
    def __call__(
        self, x: ArrayLike, mask: ArrayLike | None = None, *, has_aux: Literal[True]
    ) -> tuple[Array, Routing]: ...

    def __call__(
        self,
        x: Float[ArrayLike, "*batch features"],
        mask: Bool[ArrayLike, "*batch"] | None = None,
        *,
        has_aux: bool = False,
    ) -> Array | tuple[Array, Routing]:
        """Mix the experts for each token.

        Args:
            x: The tokens, with any leading axes.
            mask: False for padding, which runs no expert and gives zeros, whatever it holds.
            has_aux: Whether to return the `Routing` too.
        """
        x, router = as_float(x, "x"), self.router_kernel[...]
        if x.shape[-1:] != router.shape[:1]:
            raise ValueError(f"x has shape {x.shape}, but the layer takes {len(router)} features.")
        real = as_mask(True if mask is None else mask, x.shape[:-1], "mask")[..., None]
        x = jnp.where(real, x, 0)
        # A rounded score could send a token to other experts on an accelerator.
        scores = jnp.matmul(widen(x), widen(router), precision="highest")
        probs = jnp.where(real, self._route(scores), 0)
        dtype = jnp.result_type(x, router) if self.dtype is None else self.dtype
        tables = [p[...] for p in (self.in_kernel, self.in_bias, self.out_kernel, self.out_bias)]

        def expert(x: Array, z: Array) -> Array:
            in_kernel, in_bias, out_kernel, out_bias = (t[z].astype(dtype) for t in tables)
            return self.activation(x @ in_kernel + in_bias) @ out_kernel + out_bias

        y = expectation(expert, probs, x.astype(dtype), group=True).astype(dtype)
        return (y, _routing(scores, probs, real)) if has_aux else y

    def _route(self, scores: Array) -> Array:
        if callable(self.router):
            return self.router(scores)
        if self.router == "k_sparsemax":
            return jnp.asarray(k_sparsemax(scores, self.k).marginals)
        return sparsemax(scores) if self.router == "sparsemax" else entmax(scores, self.alpha)


def _routing(scores: Array, probs: Array, real: Array) -> Routing:
    def share(x: Array) -> Array:
        total = jnp.sum(jnp.where(real, x, 0), axis=tuple(range(x.ndim - 1)))
        return total / jnp.maximum(total.sum(), 0.5)

    load = share((probs != 0).astype(scores.dtype))
    loss = len(load) * jnp.sum(load * share(jax.nn.softmax(scores)))
    return Routing(probs, jnp.sum(probs != 0, axis=-1), load, loss)
