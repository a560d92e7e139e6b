"""The audit of a function on a dictionary of inputs."""

import os
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from cvljax._io.journal import Journal
from cvljax.counterfactual._audit.asking import ask
from cvljax.counterfactual._audit.finding import Finding
from cvljax.counterfactual._audit.inputs import as_list, read_inputs
from cvljax.counterfactual._audit.verdicts import group_rows, judge, make_rules

Column = Sequence[Hashable] | NDArray[Any] | Array


def audit(
    predict: Callable[[dict[str, Any]], Any],
    inputs: Mapping[str, Any],
    types: Column | None = None,
    *,
    key: Array,
    labels: Column | None = None,
    needs: Collection[str] | None = None,
    clusters: Column | None = None,
    partners: int = 4,
    tolerance: float = 0.15,
    batch: int = 256,
    budget: int | None = None,
    cache: str | os.PathLike[str] | None = None,
    verbose: bool = False,
) -> list[Finding]:
    """Replace each modality by another example's, and judge each group for a shortcut.

    With labels, a group has a shortcut if its mistakes lean towards a favourite answer, or if an
    input that it needs hardly adds to its accuracy. At most about 5% of the audits of a sound model
    flag any group. Without labels, a skewed truth cannot be told from a biased model: only an
    input that changes no answer at all is flagged, and nothing is cleared.

    It runs on the host, not under `jit`. `cvljax.audit.audit_model` writes a page too.

    Args:
        predict: Maps a dictionary like `inputs` to answers `(batch,)`, as text or integers, or to
            scores `(batch, answers)`. It is any function, jitted or not, and is asked each distinct
            input once. If all entries are arrays, it always gets `batch` rows, with padding.
        inputs: One entry per modality: an array or a pytree with a leading axis, or a list of
            strings, paths or pictures. Entries are replaced whole, so token ids will do, or row
            numbers for `predict` to look up.
        types: Each example's group, such as its type of question; by default all are "all".
        key: Draws the partners.
        labels: Each example's right answer. Text is compared without regard to case and spacing.
        needs: The modalities that a right answer depends on; by default "image" if there is one,
            and otherwise all. Another counts too if the labels show that it matters.
        clusters: Equal for examples that are not independent, such as one patient's. By default
            those that share an image, or else the input that repeats most.
        partners: Replacements per example and modality.
        tolerance: In [0, 1). A smaller lean is no shortcut, and a smaller share of what an input
            could add counts as none.
        batch: The most rows per call.
        budget: The most inputs to ask. If it is short, there are fewer partners, and then a random
            sample of the examples. Saved answers count too.
        cache: A file that keeps each answer at once, for this call and later ones. It is for one
            model only.
        verbose: Whether to show a progress bar, on standard error.

    Returns:
        One `Finding` per group and modality, the largest group first. A modality that is the
        same in all examples has none.

    Examples:
        >>> inputs = {"question": np.arange(90) % 3, "image": np.arange(90)}
        >>> truth, key = inputs["image"] % 2, jax.random.key(0)
        >>> for model in (lambda x: x["image"] % 2, lambda x: x["question"] > 0):
        ...     _, by_image = audit(model, inputs, labels=truth, key=key)
        ...     print(by_image.verdict, by_image.accuracy.value)
        none found 1.0
        shortcut 0.5
    """
    told = next((len(x) for x in (types, labels) if x is not None and hasattr(x, "__len__")), None)
    read = read_inputs(inputs, told)
    size = len(next(iter(read.values())).codes)
    kinds = ["all"] * size if types is None else as_list(types, "types", size)
    rules = make_rules(read, labels, needs, clusters, tolerance)
    trials = ask(
        predict,
        read,
        seed=np.asarray(jax.random.key_data(key)),
        partners=partners,
        batch=batch,
        budget=budget,
        journal=None if cache is None else Journal(Path(cache).expanduser()),
        verbose=verbose,
    )
    return judge(trials, read, group_rows(kinds, trials.rows), rules)
