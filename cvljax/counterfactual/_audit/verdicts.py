"""From a model's answers to a verdict on each group."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cvljax._core.arrays import check_range
from cvljax._io.errors import InputError
from cvljax.counterfactual._audit.asking import Trials
from cvljax.counterfactual._audit.finding import Finding, Verdict
from cvljax.counterfactual._audit.inputs import Input, Rows, as_codes, as_list
from cvljax.counterfactual._audit.intervals import USUAL_TAIL
from cvljax.counterfactual._audit.measures import Lean, Measures, Sample, mode

# With fewer, the variance between clusters is itself too unsure to judge by.
FEWEST, FEWEST_CLUSTERS = 20, 10
_FALSE_ALARMS = 0.05
_TESTS = 4
"""Per finding: three favourites, and the contribution."""
# An input that is read gains more than this of what there is to gain, even where four fifths of
# the labels are equal and a fifth of the answers are wrong.
_READ = 0.4


def plain(answer: Any) -> str:
    """Case and spacing do not count, and True, 1, 1.0 and "1" are one answer."""
    if isinstance(answer, int | float) and float(answer).is_integer():
        return str(int(answer))
    return " ".join(str(answer).casefold().split())


@dataclasses.dataclass(frozen=True)
class Rules:
    """How an audit is judged. See `audit` for the fields that it has too.

    Attributes:
        form: Equal for answers that mean the same.
        credit: From an example's row and an answer to [0, 1], in place of a match with its label.
    """

    labels: Sequence[Any] | None
    needs: Collection[str]
    clusters: Rows
    tolerance: float
    form: Callable[[Any], str] = plain
    credit: Callable[[int, Any], float] | None = None

    def score(self, row: int, answer: Any) -> float:
        if self.labels is None or answer is None:
            return 0.0
        if self.credit is not None:
            return self.credit(row, answer)
        return float(self.form(answer) == self.form(self.labels[row]))


def check_label(label: Any, row: int) -> str | int | float:
    label = label.tolist() if hasattr(label, "tolist") else label
    missing = isinstance(label, float) and math.isnan(label)
    if missing or not isinstance(label, str | int | float) or not str(label).strip():
        raise InputError(
            f"labels[{row}] is {repr(label)[:60]}, but an answer is text or a number. Leave "
            "unlabelled examples out."
        )
    return label


def make_rules(
    inputs: Mapping[str, Input], labels: Any, needs: Any, clusters: Any, tolerance: float
) -> Rules:
    """With the defaults filled in. It comes before any asking, so that bad input costs nothing."""
    check_range(tolerance, "tolerance", 0, 1)
    size = len(next(iter(inputs.values())).codes)
    if labels is not None:
        labels = [check_label(x, row) for row, x in enumerate(as_list(labels, "labels", size))]
    if needs is None:
        needs = ["image"] if "image" in inputs else list(inputs)
    needs = [needs] if isinstance(needs, str) else list(needs)
    if not needs or not set(needs) <= set(inputs):
        raise InputError(f"needs must name some of the inputs {list(inputs)}, not {needs}.")
    if clusters is not None:
        return Rules(labels, needs, as_codes(as_list(clusters, "clusters", size)), tolerance)
    # An input of few values is a kind of question, not a source that examples share.
    shared = [each.codes for each in inputs.values() if each.codes.max() >= FEWEST]
    shared = shared or [max((each.codes for each in inputs.values()), key=np.max)]
    codes = inputs["image"].codes if "image" in inputs else min(shared, key=np.max)
    return Rules(labels, needs, codes, tolerance)


def _percent(share: float) -> str:
    return f"{100 * share:.1f}%"


class _Judge:
    """The verdicts on one modality."""

    def __init__(
        self, name: str, trials: Trials, inputs: Mapping[str, Input], rules: Rules
    ) -> None:
        self.name, self.rules, self.needed = name, rules, name in rules.needs
        self.others = " and ".join(each for each in inputs if each != name) or "other input"
        rows, replaced = trials.rows, trials.replaced[name]
        labels = [None if rules.labels is None else rules.labels[row] for row in rows]
        known: dict[str, int] = {}
        self.spelled: list[Any] = []

        @functools.cache
        def code(answer: Any) -> int:
            if answer is None:
                return -1
            if known.setdefault(rules.form(answer), len(known)) == len(self.spelled):
                self.spelled.append(answer)
            return known[rules.form(answer)]

        encode, score = np.vectorize(code, [np.int64]), np.vectorize(rules.score, [np.float64])
        kept = [each.codes[rows] for other, each in inputs.items() if other != name]
        label_codes = encode(np.array(labels, object))
        self.sample = Sample(
            rules.clusters[rows],
            as_codes(zip(np.zeros_like(rows), *kept, strict=True)),
            encode(trials.answers),
            encode(replaced),
            label_codes,
            score(rows, trials.answers),
            score(rows[:, None], replaced),
        )
        # Labels that differ where all the other inputs are equal show that this one matters.
        wordings = self.sample.wordings
        kinds = len(set(zip(wordings, label_codes, strict=True))) - len(set(wordings))
        self.matters = self.needed or kinds >= FEWEST

    def finding(self, group: Hashable, found: Measures, tail: float) -> Finding:
        details: dict[str, Any] = {"survived": found.survival.estimate()}
        if self.rules.labels is None:
            verdict, reason = self._unlabelled(found, tail)
        else:
            lean = self._strongest(found.leans, tail)
            verdict, reason = self._labelled(found, lean, tail)
            common = found.sample.labels == (commonest := mode(found.sample.labels))
            details |= {
                "accuracy": found.accuracy.estimate(),
                "accuracy_replaced": found.accuracy_replaced.estimate(),
                "contribution": found.contribution.estimate(),
                "commonest": self.spelled[commonest],
                "accuracy_common": found.share(found.sample.credit, common).estimate(),
                "accuracy_rare": found.share(found.sample.credit, ~common).estimate(),
                "favourite": None if lean.favourite is None else self.spelled[lean.favourite],
                "lean": lean.size.estimate(),
            }
        if not (enough := is_enough(found.sample)):
            verdict = "too little data"
            reason = (
                f"A verdict needs {FEWEST} examples in {FEWEST_CLUSTERS} clusters, such as images, "
                f"and there are {len(found.sample.clusters)} in {found.sample.clusters.max() + 1}."
            )
        survival = found.survival
        fields = survival.examples, survival.value, survival.error, found.chance
        finding = Finding(group, self.name, *fields, verdict == "shortcut")
        return finding._with(
            _cleared=verdict == "none found", _enough=enough, reason=reason, **details
        )

    def _is_strong(self, lean: Lean, tail: float) -> bool:
        return lean.size.value > self.rules.tolerance and lean.size.bounds(tail)[0] > 0

    def _strongest(self, leans: list[Lean], tail: float) -> Lean:
        """The first that is sure, or else likely. So a named answer precedes each wording's."""
        strong = (x for level in (tail, USUAL_TAIL) for x in leans if self._is_strong(x, level))
        return next(strong, leans[0])

    def _unlabelled(self, found: Measures, tail: float) -> tuple[Verdict, str]:
        survival, chance = found.survival, found.chance
        beyond = survival.bounds(tail)[0] - chance > self.rules.tolerance * (1 - chance)
        if self.needed and survival.value == 1 and beyond:
            return "shortcut", (
                f"The {self.name} is ignored: the answers differ between examples, yet none "
                f"changes with another {self.name}."
            )
        return "too little data", (
            f"{_percent(survival.value)} of the answers survive another {self.name}, and "
            f"{_percent(chance)} would by chance. Without labels, a skewed truth cannot be told "
            "from a biased model."
        )

    def _labelled(self, found: Measures, lean: Lean, tail: float) -> tuple[Verdict, str]:
        name, tolerance, gain = self.name, self.rules.tolerance, found.contribution
        accuracy, without = found.accuracy.value, found.accuracy_replaced.value
        both = f"accuracy is {_percent(accuracy)}, and {_percent(without)} with another {name}"
        usual = f"its usual answer to that {self.others}"
        favourite = usual if lean.favourite is None else f"“{self.spelled[lean.favourite]}”"
        towards = lean.size.more
        leaning = (
            f"gives {favourite} to {_percent(towards.value)} of the {towards.examples:,} examples "
            f"that have another answer, and errs the other way in {_percent(lean.size.less.value)}"
        )
        if self.needed and self._is_strong(lean, tail):
            return "shortcut", f"The model {leaning}. Its {both}."
        # A gain is small only if it is so beside both the accuracy and the mistakes.
        room = min(accuracy, 1 - without)
        small = gain.value <= tolerance * room
        if self.matters and small and gain.bounds(tail)[1] < max(_READ, tolerance) * room:
            return "shortcut", f"The {name} hardly helps: {both}."
        if not accuracy:
            return "too little data", "No answer equals its label. Are they written alike?"
        if small or gain.bounds(USUAL_TAIL)[0] <= 0:
            return "too little data", (
                f"The {both}. Too few examples show whether the answer needs the {name}."
            )
        unsure = lean.size.value > tolerance or lean.size.bounds(USUAL_TAIL)[1] > 2 * tolerance
        if self.needed and unsure:
            return "too little data", f"The model {leaning}, which is too few to be sure."
        return "none found", f"The {both}" + ", and no answer is much favoured" * self.needed + "."


def is_enough(sample: Sample) -> bool:
    return len(sample.clusters) >= FEWEST and len(set(sample.clusters)) >= FEWEST_CLUSTERS


def group_rows(values: Sequence[Hashable], rows: Rows) -> dict[Hashable, NDArray[np.int64]]:
    """For each value, its places among `rows`; the largest group first."""
    groups: dict[Hashable, list[int]] = {}
    for place, row in enumerate(rows):
        # No NaN equals another, which would make each a group.
        value = values[row]
        groups.setdefault(None if value != value else value, []).append(place)
    return {x: np.array(own) for x, own in sorted(groups.items(), key=lambda each: -len(each[1]))}


def judge(
    trials: Trials, inputs: Mapping[str, Input], groups: Mapping[Hashable, Rows], rules: Rules
) -> list[Finding]:
    """A finding per group and modality. Groups are places among the trials, and may overlap."""
    judges = [_Judge(name, trials, inputs, rules) for name in trials.replaced]
    found = [
        (each, group, Measures(each.sample.take(rows)))
        for group, rows in groups.items()
        for each in judges
    ]
    tests = sum(
        _TESTS if each.needed else each.matters for each, _, x in found if is_enough(x.sample)
    )
    tail = _FALSE_ALARMS / max(tests, _TESTS)
    return [each.finding(group, measures, tail) for each, group, measures in found]
