"""One audit from start to end: ask, judge, and say what was found."""

import dataclasses
import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np

from cvljax._io.journal import Journal
from cvljax.audit._cases import Cases, baselines
from cvljax.audit._examples import examples
from cvljax.counterfactual import Estimate, Finding
from cvljax.counterfactual._audit.asking import Predict, Trials, ask
from cvljax.counterfactual._audit.inputs import Rows, read_inputs
from cvljax.counterfactual._audit.verdicts import FEWEST, group_rows, judge, make_rules
from cvljax.report._audit import Audit, Group, name_of

_LISTED, _ALIKE = 4, 0.8


def _figure(estimate: Estimate | None) -> dict[str, Any]:
    assert estimate is not None
    value, low, high, count = estimate
    value_known = None if math.isnan(value) else 100 * value
    return {"value": value_known, "low": 100 * low, "high": 100 * high, "examples": count}


def _group(key: Any, findings: Sequence[Finding], needs: Collection[str]) -> Group:
    needed = [each for each in findings if each.replaced in needs]
    flagged = [each for each in findings if each.flagged]
    unsure = [each for each in needed if each.verdict == "too little data"]
    deciding = flagged or unsure or needed or findings
    first = next(iter(needed or findings))
    group = {
        "column": key[0],
        "value": "" if key[1] is None else str(key[1]),
        "examples": first.examples,
        "verdict": deciding[0].verdict if needed or flagged else "too little data",
        "reasons": list(dict.fromkeys(each.reason for each in deciding)),
        "enough": first._enough,
        "inputs": {
            each.replaced: {"survival": _figure(each.survived), "chance": 100 * each.chance}
            for each in sorted(findings, key=lambda each: each.replaced not in needs)
        },
    }
    if first.accuracy is None:
        return group
    for each in findings:
        figures = {"accuracy": _figure(each.accuracy_replaced), "adds": _figure(each.contribution)}
        group["inputs"][each.replaced] |= figures
    return group | {
        "accuracy": _figure(first.accuracy),
        "commonest": str(first.commonest),
        "common": _figure(first.accuracy_common),
        "rare": _figure(first.accuracy_rare),
        "favourite": None if first.favourite is None else str(first.favourite),
        "lean": _figure(first.lean),
    }


def _count(groups: Sequence[Group]) -> str:
    return f"{len(groups):,} group{'s' * (len(groups) != 1)}"


def _twins(groups: Sequence[Group], members: Sequence[Rows]) -> list[Group]:
    """The flagged groups that are nearly an earlier one under another column."""
    pairs = zip(groups[1:], members[1:], strict=True)
    flagged = [(group, set(rows)) for group, rows in pairs if group["verdict"] == "shortcut"]
    return [
        group
        for place, (group, rows) in enumerate(flagged)
        if any(len(rows & other) >= _ALIKE * len(rows | other) for _, other in flagged[:place])
    ]


def _findings(
    groups: Sequence[Group], members: Sequence[Rows], scores: dict[str, float]
) -> tuple[str, list[str]]:
    """The verdict, and its sentences."""
    whole, *parts = groups
    flagged = [each for each in parts if each["verdict"] == "shortcut"]
    cleared = [each for each in parts if each["verdict"] == "none found"]
    unsure = [each for each in parts if each["verdict"] == "too little data"]

    def told(group: Group) -> str:
        name = name_of(group)
        return f"{name[0].upper()}{name[1:]} ({group['examples']:,}): {group['reasons'][0]}"

    def named(some: Sequence[Group]) -> str:
        more = f" and {len(some) - _LISTED:,} more" * (len(some) > _LISTED)
        return ", ".join(map(name_of, some[:_LISTED])) + more

    # Where one part is sound, the fault is the other parts' and not the whole's.
    overall = [whole] * (whole["verdict"] == "shortcut" and not (flagged and cleared))
    if flagged or overall:
        places = ["overall"] * len(overall) + [f"in {_count(flagged)}"] * bool(flagged)
        verdict, twins = "shortcut", _twins(groups, members)
        first = [*overall, *(each for each in flagged if each not in twins)][:_LISTED]
        said = [f"The model takes a shortcut {', and '.join(places)}.", *map(told, first)]
        if others := [each for each in flagged if each not in first]:
            said.append(f"Also flagged: {named(others)}.")
    elif whole["verdict"] == "none found":
        verdict, said = "none found", ["No shortcut was found.", told(whole)]
    else:
        lacking = "there is too little data" if "accuracy" in whole else "the data has no labels"
        said = [f"The audit cannot say if the model takes a shortcut: {lacking}.", told(whole)]
        verdict = "too little data"
    if "accuracy" not in whole:
        return verdict, said
    if cleared:
        said.append(f"None was found in {named(cleared)}.")
    if unsure:
        said.append(f"There is too little data to judge {_count(unsure)}: {named(unsure)}.")
    commonest, *alone = list(scores.values())[1:3]
    said.append(
        f"The accuracy on all {whole['examples']:,} is {whole['accuracy']['value']:.1f}%. Always "
        f"giving the commonest answer scores {commonest:.1f}%"
        + "".join(f", and the usual answer to each question {x:.1f}%" for x in alone)
        + "."
    )
    return verdict, said


def _asked(trials: Trials, size: int, partners: int) -> list[str]:
    count, made = len(trials.rows), np.mean([(x >= 0).sum(1) for x in trials.partners.values()])
    which = f"All {size:,}" if count == size else f"A random {count:,} of the {size:,}"
    notes = [
        f"{which} examples were asked as they are, and with each input replaced by another "
        f"example's, {made:.2g} times on average. That made {trials.asked:,} different requests."
    ]
    if count < size or made < partners:
        notes.append("The budget allowed no more.")
    if trials.reused:
        notes.append(f"{trials.reused:,} of the answers were saved ones, from an earlier audit.")
    return notes


def conduct(
    subject: str,
    predict: Predict,
    cases: Cases,
    *,
    batch: int,
    splits: Sequence[str] = (),
    partners: int = 4,
    budget: int | None = None,
    seed: int = 0,
    needs: Collection[str] | None = None,
    clusters: Any = None,
    journal: Journal | None = None,
    verbose: bool = False,
) -> Audit:
    inputs = read_inputs(cases.inputs)
    rules = make_rules(inputs, cases.labels, needs, clusters, tolerance=0.15)
    rules = dataclasses.replace(rules, form=cases.form, credit=cases.credit)
    limits: Any = {"partners": partners, "batch": batch, "budget": budget}
    trials = ask(predict, inputs, seed=seed, journal=journal, verbose=verbose, **limits)

    members: dict[Hashable, Rows] = {("", None): np.arange(len(trials.rows))}
    for column, values in cases.groups.items():
        members |= {(column, x): rows for x, rows in group_rows(values, trials.rows).items()}
    found, each = judge(trials, inputs, members, rules), len(trials.replaced)
    groups = [
        _group(key, found[each * i : each * (i + 1)], rules.needs) for i, key in enumerate(members)
    ]
    scores = {}
    if rules.labels is not None:
        scores = {"The model": groups[0]["accuracy"]["value"]}
        scores |= baselines(cases, trials.rows.tolist())
    verdict, findings = _findings(groups, list(members.values()), scores)
    for name, figures in groups[0]["inputs"].items() if scores else ():
        scores[f"The model, with another example's {name}"] = figures["accuracy"]["value"]
    pairs = zip(groups, members.values(), strict=True)
    first = [rows for group, rows in pairs if group["verdict"] == "shortcut" and group["column"]]
    notes = [*cases.notes, *[f"The audit is of {' and '.join(splits)}."] * bool(splits)]
    notes += _asked(trials, len(rules.clusters), partners)
    if fixed := [name for name in inputs if name not in trials.replaced]:
        notes.append(f"The {' and '.join(fixed)} is the same throughout, so it was not replaced.")
    shown = examples(cases, inputs, trials, rules, first)
    return Audit(subject, verdict, findings, groups, scores, shown, notes, splits)


def is_sample(audit: Audit, size: int) -> bool:
    return bool(audit.groups[0]["examples"] < size)


def more_data(audit: Audit) -> list[tuple[str, str]]:
    """What would let the audit say more, where no command does."""
    if "accuracy" not in audit.groups[0]:
        return [("For a verdict, add the right answers and audit again.", "")]
    if audit.verdict != "too little data":
        return []
    reason = (
        f"For a verdict, audit more examples. A group needs {FEWEST} at least, and usually some "
        "dozens whose answer is not its commonest."
    )
    return [(reason, "")]
