"""A finished audit, and its words and tables."""

import dataclasses
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from cvljax._io.storage import Location
from cvljax._io.terminal import inert
from cvljax.report._summary import Table
from cvljax.report._templates import render, write

Group = dict[str, Any]

SURVIVAL = "Shortcut audit: how often a validation answer survives a replacement, in percent"


@dataclasses.dataclass(frozen=True)
class Audit:
    """What an audit found, as JSON values. `print` gives its findings, and a notebook its page.

    Attributes:
        subject: The model and the data.
        verdict: "shortcut", "none found" or "too little data".
        findings: Sentences, of which the first is the conclusion.
        groups: For each group, its `column`, `value`, number of `examples`, `verdict`, `reasons`
            and figures. A figure is in percent: `{"value", "low", "high", "examples"}`.
        baselines: Accuracies in percent, by what was asked in place of the model.
        examples: Right answers, wrong ones, and those that another input got too.
        notes: On the data, and on what was asked.
        splits: For a run, those that were audited.
        advice: What to try next, as pairs of a reason and a command, which may be empty.
    """

    subject: str
    verdict: str
    findings: Sequence[str]
    groups: Sequence[Group] = dataclasses.field(repr=False)
    baselines: dict[str, float] = dataclasses.field(repr=False)
    examples: Sequence[dict[str, Any]] = dataclasses.field(repr=False)
    notes: Sequence[str] = dataclasses.field(repr=False)
    splits: Sequence[str] = dataclasses.field(default=(), repr=False)
    advice: Sequence[Sequence[str]] = dataclasses.field(default=(), repr=False)

    def write(self, path: Location) -> None:
        """Write the page, as one self-contained HTML file."""
        write(Path(path).expanduser(), "audit.html", audit=for_page(self))

    def _repr_html_(self) -> str:
        # In a frame, the page's styles leave the notebook's alone.
        return render("frame.html", page=render("audit.html", audit=for_page(self)))

    def __str__(self) -> str:
        return in_words(self.findings, self.advice)


def in_words(findings: Sequence[str], advice: Sequence[Sequence[str]]) -> str:
    """For the terminal. A command stays on one line, so that it can be copied."""
    lines = [textwrap.fill(each, 100) for each in findings[:1]]
    lines += [textwrap.fill(f"- {each}", 100, subsequent_indent="  ") for each in findings[1:]]
    for reason, command in advice:
        lines += ["", textwrap.fill(reason, 100), *[f"  {command}"] * bool(command)]
    return inert("\n".join(lines))


def name_of(group: Group) -> str:
    if not group["column"]:
        return "all examples"
    return f"{group['column'].replace('_', ' ')} “{group['value']}”"


def _cell(figure: dict[str, Any], counted: bool = False) -> str:
    if figure["value"] is None:
        return "no examples"
    count = f", n = {figure['examples']:,}" * counted
    return f"{figure['value']:z.1f}\n{figure['low']:z.1f} to {figure['high']:z.1f}{count}"


_Column = tuple[str, str, Callable[[Group], str]]


def _by_input(name: str) -> dict[str, list[_Column]]:
    def figure(key: str) -> Callable[[Group], str]:
        return lambda group: _cell(group["inputs"][name][key])

    return {
        "accuracy": [
            (
                f"with another {name}",
                f"The accuracy against the same labels when the {name} is another example's.",
                figure("accuracy"),
            ),
            (f"the {name} adds", f"The accuracy, less that with another {name}.", figure("adds")),
        ],
        "survival": [
            (
                f"survive another {name}",
                f"How many answers stay the same when the {name} is another example's.",
                figure("survival"),
            ),
            (
                f"by chance ({name})",
                f"How often an answer equals that to another example, with its {name} replaced.",
                lambda group: f"{group['inputs'][name]['chance']:.1f}",
            ),
        ],
    }


_VERDICT: list[_Column] = [
    ("verdict", "A shortcut, none found, or too little data to say.", lambda x: x["verdict"]),
    ("examples", "How many of the group were asked.", lambda x: f"{x['examples']:,}"),
]
_ACCURACY: _Column = ("accuracy", "How many are answered rightly.", lambda x: _cell(x["accuracy"]))
_RARE: list[_Column] = [
    (
        "commonest answer",
        "The group's commonest label, and its share.",
        lambda x: f"{x['commonest']}\n{100 * x['common']['examples'] / x['examples']:.1f}",
    ),
    ("common", "The accuracy where that is the label.", lambda x: _cell(x["common"], True)),
    ("rare", "The accuracy where another is.", lambda x: _cell(x["rare"], True)),
    (
        "favourite",
        "The answer that the model's mistakes lean to most. Each wording may have its own.",
        lambda x: "each wording's" if x["favourite"] is None else x["favourite"],
    ),
    (
        "lean",
        "How often the favourite is given in place of another answer, less how often that other "
        "is given in its place. It is 0 for mistakes that go both ways, and 100 for a fixed guess.",
        lambda x: _cell(x["lean"], True),
    ),
]


def _tables(groups: Sequence[Group]) -> Iterator[Table]:
    if not groups:
        return
    inputs = [_by_input(name) for name in groups[0]["inputs"]]
    accuracy, survival = ([c for x in inputs for c in x[key]] for key in ("accuracy", "survival"))
    parts = {"Which answers survive a replacement": [*_VERDICT, *survival]}
    if "accuracy" in groups[0]:
        parts = {
            "What each input adds": [*_VERDICT, _ACCURACY, *accuracy],
            "Common answers against rare ones": _RARE,
            "Which answers survive a replacement": survival,
        }
    for title, columns in parts.items():
        rows = [[name_of(group), *(cell(group) for *_, cell in columns)] for group in groups]
        legend = {name: meaning for name, meaning, _ in columns}
        yield Table(title, ["group", *legend], rows, legend)


def for_page(audit: Audit) -> dict[str, Any]:
    judged = [x for x in audit.groups if x["enough"] or not x["column"]]
    small = [x for x in audit.groups if x["column"] and not x["enough"]]
    rows = [[name, f"{value:.1f}"] for name, value in audit.baselines.items()]
    kinds = dict.fromkeys(each["kind"] for each in audit.examples)
    return {
        **vars(audit),
        "baselines": Table("", ["answered by", "accuracy"], rows),
        "tables": list(_tables(judged)),
        "reasons": [(name_of(x), x["verdict"], " ".join(x["reasons"])) for x in judged],
        "small": (len(small), list(_tables(small))),
        "examples": {kind: [x for x in audit.examples if x["kind"] == kind] for kind in kinds},
    }


def survival_table(audit: Audit) -> dict[str, list[dict[str, Any]]]:
    """Among a result's tables, where scripts look for the verdict on each type of question."""
    words = {"shortcut": "yes", "none found": "no", "too little data": "too few"}
    rows = [
        {
            "type": group["value"],
            "questions": group["examples"],
            "by chance": group["inputs"].get("image", {}).get("chance"),
            **{
                f"new {name}": group["inputs"].get(name, {}).get("survival", {}).get("value")
                for name in ("image", "question")
            },
            "shortcut": words[group["verdict"]],
        }
        for group in audit.groups
        if group["column"] == "question_type"
    ]
    return {SURVIVAL: rows} if rows else {}
