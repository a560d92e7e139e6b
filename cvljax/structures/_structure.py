"""What a solver may ask of a structure."""

from typing import Any, NoReturn, Protocol

from jax import Array

_OPERATIONS = (
    *("argmax", "marginals", "log_partition", "top_k", "sample", "log_prob", "entropy", "kl"),
    *("to_outcome", "to_indicators"),
)


class Structure(Protocol):
    """A set of outcomes, each made of parts and scored by the sum of its parts' scores.

    Implement only what your solver needs: `argmax` is enough for `sparsemap`, and `top_k` for
    `k_sparsemax`. In a subclass, the other operations raise an error that names those that exist.
    Keep a structure frozen and hashable, so that it can be a static argument of `jit`. It may
    have the attributes `ndim` and `unpenalised`, which mean what they do in `from_map`.

    `scores` is an array, or a pytree of them, with any leading batch axes; `-inf` forbids a
    part. `lengths` gives the real size of each padded example.
    """

    def argmax(self, scores: Any, lengths: Any = None) -> Any:
        """The best outcome, as 0/1 indicators shaped like `scores`."""
        unsupported(self, "argmax")

    def marginals(self, scores: Any, lengths: Any = None) -> Any:
        """The expected indicators under the Gibbs distribution, p(z) ~ exp(score(z))."""
        unsupported(self, "marginals")

    def log_partition(self, scores: Any, lengths: Any = None) -> Array:
        """The log of the sum of exp(score(z)) over all outcomes."""
        unsupported(self, "log_partition")

    def top_k(self, scores: Any, k: int, lengths: Any = None) -> tuple[Array, Array]:
        """The k best outcomes `(*batch, k, ...)` and their scores `(*batch, k)`, best first.

        The returned scores must be differentiable in `scores`. If fewer than k outcomes
        exist, the spare slots hold -1 and score `-inf`. `k_sparsemax` asks for one more than
        its own k, to learn whether any outcome is left.
        """
        unsupported(self, "top_k")

    def sample(self, key: Array, scores: Any, lengths: Any = None) -> Array:
        """One outcome per example, from the Gibbs distribution."""
        unsupported(self, "sample")

    def log_prob(self, scores: Any, outcome: Array, lengths: Any = None) -> Array:
        """The log-probability of one outcome per example."""
        unsupported(self, "log_prob")

    def entropy(self, scores: Any, lengths: Any = None) -> Array:
        """The entropy of the Gibbs distribution, in nats."""
        unsupported(self, "entropy")

    def kl(self, scores: Any, other_scores: Any, lengths: Any = None) -> Array:
        """The Kullback-Leibler divergence of the first scores' distribution from the others'."""
        unsupported(self, "kl")

    def to_outcome(self, indicators: Any) -> Array:
        """The integer code of the outcome that `indicators` describe."""
        unsupported(self, "to_outcome")

    def to_indicators(self, outcome: Array, scores: Any) -> Any:
        """The indicators of `outcome`; `scores` gives only their shapes and type."""
        unsupported(self, "to_indicators")


def available(structure: object) -> list[str]:
    """The operations that `structure` implements, and does not just explain the lack of."""
    return [
        name
        for name in _OPERATIONS
        if hasattr(structure, name)
        and getattr(type(structure), name, None) is not getattr(Structure, name)
        and getattr(getattr(structure, name), "__annotations__", {}).get("return") is not NoReturn
    ]


def overrides(structure: object) -> bool:
    """Whether a subclass has changed the outcomes, so that our fast paths do not hold."""
    kind, names = type(structure), ("argmax", "to_outcome", "to_indicators")
    base = next(each for each in kind.__mro__ if each.__module__.startswith("cvljax."))
    return any(getattr(kind, name) is not getattr(base, name) for name in names)


def keeps_stale_top_k(structure: object) -> bool:
    """Whether a subclass has changed a built-in structure's `argmax`, and not its `top_k`."""
    kind: Any = type(structure)
    owner: Any = next((base for base in kind.__mro__ if "top_k" in vars(base)), kind)
    built_in = hasattr(owner, "_describe") or hasattr(owner, "_program")
    return built_in and kind.argmax is not owner.argmax


def require(structure: object, operation: str) -> None:
    if isinstance(structure, type):
        raise ValueError(f"structure must be an instance: {structure.__name__}(), not the class.")
    if operation not in available(structure):
        unsupported(structure, operation)


def unsupported(structure: object, operation: str) -> NoReturn:
    offered = ", ".join(available(structure)) or "no operation"
    raise ValueError(
        f"The structure {type(structure).__name__} has no {operation}; it offers {offered}."
    )
