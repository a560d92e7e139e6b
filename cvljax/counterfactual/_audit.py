"""The shortcut audit: which answers survive the loss of an input?"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from cvljax._core.arrays import batch_size, check_count, check_range, take_rows

# Fewer examples than this are never flagged, since their standard error is itself unreliable.
FEWEST = 20
# The answers beyond this share of a type's are strays, which do not lower its chance level.
_USUAL = 0.95


class Finding(NamedTuple):
    """One type of question under one kind of replacement. Shares are from 0 to 1."""

    type: Hashable
    replaced: str
    """The modality that was taken from another example."""
    examples: int
    survival: float
    """How often the answer stayed the same."""
    error: float
    """The standard error of that."""
    chance: float
    """One over the number of answers that make up 95% of this type's; at most a half."""
    flagged: bool


def audit(
    predict: Callable[[dict[str, Any]], Any],
    inputs: Mapping[str, Any],
    types: Sequence[Hashable] | NDArray[Any] | Array | None = None,
    *,
    key: Array,
    partners: int = 4,
    tolerance: float = 0.15,
    batch: int = 256,
) -> list[Finding]:
    """Measure how often a model's answer survives replacing each modality by another example's.

    An answer that survives the loss of the image came from the question. A type is flagged when
    its survival, less two standard errors, is over `tolerance` of the way from chance to 1.
    Audit on held-out examples of the training distribution, where the shortcut pays.

    The audit needs no labels, so it cannot tell when a replacement leaves the true answer as it
    was. So a perfect model is flagged too if one answer is right for most images, or for most
    questions about a simple image. It runs on the host, not under `jit`.

    Args:
        predict: Maps a dictionary like `inputs` to answers `(batch,)` or scores
            `(batch, answers)`. It is any function, jitted or not, and always gets `batch` rows.
        inputs: One entry per modality: an array or a pytree with a leading axis. Entries are
            replaced whole, so token ids will do, or row numbers for `predict` to look up.
        types: Each example's type of question; by default all are one type, "all".
        key: Draws the partners.
        partners: Replacements per example. One that equals the original is not counted.
        tolerance: In [0, 1); see above.
        batch: The rows per call.

    Returns:
        One `Finding` per type and modality, the commonest type first.

    Examples:
        >>> inputs = {"question": np.arange(60) % 3, "image": np.arange(60)}
        >>> found = audit(lambda x: x["question"], inputs, key=jax.random.key(0))
        >>> [(each.replaced, each.survival, each.flagged) for each in found]
        [('question', 0.0, False), ('image', 1.0, True)]
    """
    check_count(partners, "partners")
    check_count(batch, "batch")
    check_range(tolerance, "tolerance", 0, 1)
    if not isinstance(inputs, Mapping):
        raise ValueError("inputs must be a dictionary with one entry per modality.")
    inputs = {name: jax.tree.map(np.asarray, entry) for name, entry in inputs.items()}
    size = batch_size(inputs, "inputs")
    labels = ["all"] * size if types is None else getattr(types, "tolist", lambda: list(types))()
    if size < 2 or len(labels) != size:
        raise ValueError(
            f"There are {size} inputs and {len(labels)} types; both must be equal, and at least 2."
        )
    own = np.arange(size)

    def answers(rows: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
        found = []
        for start in range(0, size, batch):
            part = np.minimum(start + np.arange(batch), size - 1)
            given = np.asarray(
                predict({n: take_rows(x, rows.get(n, own)[part]) for n, x in inputs.items()})
            )
            found.append(_as_answers(given, batch))
        return np.concatenate(found)[:size]

    factual, trials = answers({}), {}
    offsets = np.asarray(jax.random.randint(key, (partners, size), 1, size))
    for name, entry in inputs.items():
        others = (own + offsets) % size
        trials[name] = (
            np.stack([answers({name: rows}) for rows in others], axis=1),
            np.stack([_differs(entry, rows) for rows in others], axis=1),
        )
    groups: dict[Hashable, list[int]] = {}
    for row, label in enumerate(labels):
        groups.setdefault(label, []).append(row)
    return [
        _finding(label, name, factual[rows], changed[rows], counted[rows], tolerance)
        for label, rows in sorted(groups.items(), key=lambda group: -len(group[1]))
        for name, (changed, counted) in trials.items()
        if counted[rows].any()
    ]


def _as_answers(given: NDArray[Any], batch: int) -> NDArray[Any]:
    if given.shape == (batch,) and given.dtype.kind in "biuUSO":
        return given
    if given.ndim != 2 or len(given) != batch or given.shape[1] < 2:
        raise ValueError(
            f"predict must return whole answers of shape ({batch},), or scores of shape "
            f"({batch}, 2 or more), not {given.dtype} of shape {given.shape}. "
            "Compare a single score with its threshold."
        )
    if np.isnan(given).any():
        raise ValueError("predict returned NaN.")
    return np.asarray(given.argmax(1))


def _differs(tree: Any, rows: NDArray[Any]) -> NDArray[np.bool_]:
    unequal = [(x != x[rows]).reshape(len(x), -1).any(1) for x in jax.tree.leaves(tree)]
    return np.asarray(np.any(unequal, axis=0))


def _finding(
    label: Hashable,
    name: str,
    factual: NDArray[Any],
    changed: NDArray[Any],
    counted: NDArray[np.bool_],
    tolerance: float,
) -> Finding:
    used = counted.any(1)
    shares = np.mean((changed == factual[:, None])[used], axis=1, where=counted[used])
    survival, error = float(shares.mean()), float(shares.std() / np.sqrt(len(shares)))
    _, counts = np.unique(factual, return_counts=True)
    chance = 1 / max(2, 1 + int(np.sum(np.cumsum(np.sort(counts)[::-1]) < _USUAL * len(factual))))
    excess = (survival - 2 * error - chance) / (1 - chance)
    flagged = len(shares) >= FEWEST and excess > tolerance
    return Finding(label, name, len(shares), survival, error, chance, flagged)
