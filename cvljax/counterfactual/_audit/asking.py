"""Putting the examples and their replacements to a model, none twice and within a budget."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cvljax._core.arrays import check_count
from cvljax._io.errors import InputError
from cvljax._io.journal import Journal
from cvljax.counterfactual._audit.inputs import Input, Rows

Predict = Callable[[dict[str, Any]], Any]


class Trials(NamedTuple):
    """What the model said. Each array has a row for each example that was asked."""

    rows: Rows
    """Those examples' places among the inputs."""
    answers: NDArray[Any]
    partners: dict[str, Rows]
    """By modality, the examples that gave the replacements; -1 beyond the budget."""
    replaced: dict[str, NDArray[Any]]
    """The answers under those replacements; `None` beyond the budget."""
    asked: int
    """The number of different requests."""
    reused: int
    """How many of those had a saved answer."""


def _draw_partners(codes: Rows, count: int, rng: np.random.Generator) -> Rows:
    """Shape `(count, examples)`, uniform among the examples whose value differs."""
    sizes = np.bincount(codes)
    starts = (np.cumsum(sizes) - sizes)[None, codes]
    drawn = rng.integers(len(codes) - sizes[codes], size=(count, len(codes)))
    places: Rows = drawn + (drawn >= starts) * sizes[None, codes]
    return np.argsort(codes, kind="stable")[places]


def _plan(
    inputs: Mapping[str, Input], partners: int, seed: Any
) -> tuple[NDArray[np.int64], list[str]]:
    """Requests in order, each as its example, modality, round and the row of every input.

    Examples come in random order with one replacement per modality, and then the further rounds.
    So a small budget buys many examples, and a larger one asks all that a smaller one did.
    """
    rngs = np.random.default_rng(seed).spawn(len(inputs) + 1)
    order = rngs[0].permutation(len(next(iter(inputs.values())).codes))
    own = np.stack([order, *[np.full_like(order, -1)] * 2, *[order] * len(inputs)], axis=1)
    rounds, varied = [[own], *([] for _ in range(partners - 1))], []
    for place, (name, each) in enumerate(inputs.items()):
        if each.codes.any():
            varied.append(name)
            for number, others in enumerate(_draw_partners(each.codes, partners, rngs[place + 1])):
                rounds[number].append(changed := own.copy())
                changed[:, 1], changed[:, 2], changed[:, 3 + place] = place, number, others[order]
    if not varied:
        raise InputError("All the examples are equal, so there is nothing to replace an input by.")
    return np.concatenate([np.stack(x, axis=1).reshape(-1, own.shape[1]) for x in rounds]), varied


def _as_answers(given: Any, count: int) -> list[Any]:
    try:
        array = np.asarray(given)
    except ValueError:
        array = np.asarray(given, object)
    if array.ndim and len(array) != count:
        raise InputError(f"predict returned {len(array)} answers for {count} inputs.")
    if array.ndim == 2 and array.shape[1] > 1 and array.dtype.kind not in "USO":
        if np.isnan(array).any():
            raise InputError("predict returned NaN.")
        array = array.argmax(1)
    answers = (array.astype(str) if array.dtype.kind == "S" else array).tolist()
    for answer in answers if array.ndim else [None]:
        if not isinstance(answer, str | int):
            raise InputError(
                f"predict must return {count} answers, each text or a whole number, or scores of "
                f"shape ({count}, 2 or more), not {repr(answer if array.ndim else given)[:80]}."
                + " Compare a single score with its threshold."
                * isinstance(answer, float)
            )
    return list(answers)


def _answer_all(
    predict: Predict,
    inputs: Mapping[str, Input],
    requests: Rows,
    batch: int,
    journal: Journal | None,
    verbose: bool,
) -> tuple[NDArray[Any], int]:
    """The answer to each request, which is a row of each input, and how many were saved ones."""
    # Imported late, so that `import cvljax` does not load rich.
    from cvljax._io.terminal import progress_bar

    def key(request: Rows) -> str:
        parts = (each.digests[row] for each, row in zip(inputs.values(), request, strict=True))
        return hashlib.sha256(b"".join(parts)).hexdigest()[:32]

    keys = list(map(key, requests)) if journal else []
    answers = np.full(len(requests), None)
    if journal:
        answers[:] = list(map(journal.answers.get, keys))
    left = np.flatnonzero([answer is None for answer in answers])
    padded, reused = not any(each.listed for each in inputs.values()), len(requests) - len(left)
    with progress_bar("Asking the model", len(requests), reused, show=verbose) as show:
        for start in range(0, len(left), batch):
            part = left[start : start + batch]
            rows = requests[np.resize(part, batch) if padded else part]
            given = predict(
                {name: x.take(rows[:, i]) for i, (name, x) in enumerate(inputs.items())}
            )
            answers[part] = _as_answers(given, len(rows))[: len(part)]
            if journal:
                journal.add({keys[index]: answers[index] for index in part})
            show(reused + start + len(part), "")
    return answers, reused


def ask(
    predict: Predict,
    inputs: Mapping[str, Input],
    *,
    seed: Any,
    partners: int,
    batch: int,
    budget: int | None = None,
    journal: Journal | None = None,
    verbose: bool = False,
) -> Trials:
    check_count(partners, "partners")
    check_count(batch, "batch")
    plan, varied = _plan(inputs, partners, seed)
    codes = np.stack([x.codes[plan[:, 3 + i]] for i, x in enumerate(inputs.values())], axis=1)
    _, first, which = np.unique(codes, axis=0, return_index=True, return_inverse=True)
    if budget is not None:
        check_count(budget, "budget", minimum=2 * (1 + len(varied)))
        if budget < len(first):
            end = np.sort(first)[budget]
            # An example is asked with its first replacements, or not at all.
            plan = plan[: end if plan[end, 2] > 0 else end - end % (1 + len(varied))]
    distinct = np.sort(first[first < len(plan)])
    found, reused = _answer_all(predict, inputs, plan[distinct, 3:], batch, journal, verbose)
    answers = found[np.searchsorted(distinct, first[which.ravel()[: len(plan)]])]

    rows = np.sort(plan[plan[:, 1] < 0, 0])
    place, own = np.searchsorted(rows, plan[:, 0]), plan[:, 1] < 0
    trials = Trials(rows, answers[own][np.argsort(place[own])], {}, {}, len(distinct), reused)
    for name in varied:
        index = list(inputs).index(name)
        chosen = plan[:, 1] == index
        at = place[chosen], plan[chosen, 2]
        trials.partners[name] = np.full((len(rows), partners), -1)
        trials.replaced[name] = np.full((len(rows), partners), None)
        trials.partners[name][at] = plan[chosen, 3 + index]
        trials.replaced[name][at] = answers[chosen]
    return trials
