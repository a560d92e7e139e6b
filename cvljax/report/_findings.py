"""Finished runs' results in plain words."""

import collections
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cvljax.report._summary import figure_text, summarize_results

Result = dict[str, Any]
RUN = "@RUN"
"""Stands for the run's folder in stored advice, so that the folder may move."""


class Findings(NamedTuple):
    sentences: list[str]
    """The first is the main one."""
    advice: list[list[str]]
    verdict: str


def _headline(summary: dict[str, Any]) -> tuple[str, list[str]]:
    """The metric to speak of, and the splits that all methods have it for."""
    methods = [method["metrics"] for method in summary["methods"].values()]
    splits = [x for x in methods[0] if x != "test_shuffled" and all(x in each for each in methods)]
    has_accuracy = splits and all("accuracy" in each[x] for each in methods for x in splits)
    return "accuracy" if has_accuracy else "loss", splits


def _score(metrics: dict[str, Any], split: str, name: str) -> str:
    return figure_text(metrics[split].get(name), name) + "%" * (name == "accuracy")


def _one_method(results: list[Result], summary: dict[str, Any]) -> Iterator[str]:
    (name, splits), first = _headline(summary), results[0]
    metrics, counts = summary["methods"][first["method"]]["metrics"], first.get("counts", {})
    sizes = {split: f" ({each['examples']:,} examples)" for split, each in counts.items()}
    parts = (f"{_score(metrics, x, name)} on {x}{sizes.get(x, '')}" for x in splits)
    yield f"The {name} is {', '.join(parts)}."
    split = "test" if "test" in splits else next(iter(splits), "")
    if len(results) == 1 and (worst := first.get("worst_groups", {}).get(split)):
        yield (
            f"The worst group on {split} is {worst['column'].replace('_', ' ')} "
            f"“{worst['value']}”, with {worst['accuracy']:.1f}% of {worst['examples']:,} right."
        )
    if ceiling := metrics.get(split, {}).get("accuracy_ceiling"):
        yield (
            f"The model cannot give every answer that {split} has, so it could score "
            f"{ceiling['mean']:.1f}% there at most."
        )


def _several(summary: dict[str, Any]) -> Iterator[str]:
    name, splits = _headline(summary)
    methods = {method: each["metrics"] for method, each in summary["methods"].items()}
    for split in splits:
        means = {m: x[split][name]["mean"] for m, x in methods.items()}
        known = (method for method, mean in means.items() if mean is not None)
        ranked = sorted(known, key=means.__getitem__, reverse=name == "accuracy")
        if len(ranked) > 1:
            best, second = (methods[method][split][name] for method in ranked[:2])
            spread = max(best["std"] or 0, second["std"] or 0)
            close = abs(best["mean"] - second["mean"]) <= spread
            yield (
                f"On {split}, {ranked[0]} has the best {name}, "
                f"{_score(methods[ranked[0]], split, name)}, and {ranked[1]} is next with "
                f"{_score(methods[ranked[1]], split, name)}."
                + " That is within the spread between seeds."
                * close
            )


def located(advice: Sequence[Sequence[str]], folder: Path) -> list[list[str]]:
    path = shlex.quote(str(folder.expanduser().resolve()))
    return [[why, re.sub(rf"(?<= ){RUN}\b", lambda _: path, command)] for why, command in advice]


def findings(results: list[Result], folders: Sequence[Path]) -> Findings:
    """Of runs of one task."""
    summary, audits = summarize_results(results), [x for x in results if "audit" in x]
    alone = len(summary["methods"]) == 1
    said = list(_one_method(results, summary) if alone else _several(summary))
    flagged = [each for each in audits if each["audit"]["verdict"] == "shortcut"]
    if len(results) == 1 and audits:
        conclusion, *details = audits[0]["audit"]["findings"]
        audited = f"{conclusion.removesuffix('.')} (audit of {audits[0]['audit']['split']})."
        said = [audited, *details, *said]
    elif audits:
        runs, found = (collections.Counter(x["method"] for x in xs) for xs in (audits, flagged))
        parts = (f"{found[method]} of {count} runs of {method}" for method, count in runs.items())
        said.append(f"The audit finds a shortcut in {', '.join(parts)}.")
    # Among several methods, one run's advice would be to train another of them.
    first = results.index((flagged or results)[0])
    advice = located(results[first].get("advice", []), folders[first]) if alone else []
    return Findings(said or ["No method has a finite score."], advice, "shortcut" * bool(flagged))
