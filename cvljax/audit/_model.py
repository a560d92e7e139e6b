"""The audit of anyone's function, with its page and its saved answers."""

import dataclasses
import uuid
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cvljax._io.errors import InputError
from cvljax._io.journal import Journal
from cvljax._io.storage import Location
from cvljax._io.terminal import say
from cvljax.audit._cases import Cases, Shown, question_groups
from cvljax.audit._conduct import conduct, is_sample, more_data
from cvljax.counterfactual._audit.inputs import as_list, read_inputs
from cvljax.counterfactual._audit.verdicts import check_label, plain
from cvljax.data import File, vqa
from cvljax.data.images import is_image, open_image, without_suffix
from cvljax.report._audit import Audit

BUDGET, BATCH, PARTNERS = 3000, 16, 2


def _shown(item: Any) -> Shown:
    if isinstance(item, Image.Image):
        return item
    if isinstance(item, np.ndarray) and item.dtype == np.uint8 and item.ndim in (2, 3):
        return Image.fromarray(item) if item.shape[2:] in ((), (3,), (4,)) else str(item)
    named = isinstance(item, Path) or (isinstance(item, str) and without_suffix(item) != item)
    try:
        if named and is_image(file := File(Path(item))):
            return open_image(file, file.read())
    except InputError:
        pass  # It may be an address that only the model can open, and its name says enough.
    return str(item)


def _answers(labels: Any, size: int) -> list[list[str]]:
    given = [x if isinstance(x, list | tuple) else [x] for x in as_list(labels, "labels", size)]
    found = [[check_label(x, row) for x in each or [None]] for row, each in enumerate(given)]
    return [[x if isinstance(x, str) else plain(x) for x in each] for each in found]


def _cases(inputs: Mapping[str, Any], labels: Any, groups: Any) -> Cases:
    if not isinstance(inputs, Mapping) or not inputs or str in map(type, inputs.values()):
        raise ValueError("inputs must be a dictionary with a list for each argument of predict.")
    lists = {name: list(column) for name, column in inputs.items()}
    size = len(next(iter(lists.values())))
    read = read_inputs(lists, size)
    answers = None if labels is None else _answers(labels, size)
    questions = []
    if all(isinstance(text, str) for text in lists.get("question", [None])):
        images = read["image"].codes if "image" in read else range(size)
        questions = [
            vqa.answered(text, str(image), answers[row] if answers else ())
            for row, (text, image) in enumerate(zip(lists["question"], images, strict=True))
        ]
    named = {} if groups is None else groups if isinstance(groups, Mapping) else {"group": groups}
    columns: dict[str, Sequence[Hashable]] = {
        n: as_list(x, "groups", size) for n, x in named.items()
    }
    if groups is None and questions:
        columns = question_groups(questions)

    def show(name: str, rows: Sequence[int]) -> list[Shown]:
        return [_shown(lists[name][row]) for row in rows]

    return Cases(lists, answers, columns, show, questions=questions if answers else ())


def open_journal(out: Path, model: str, version: str, fresh: bool = False) -> Journal:
    """Beside the page. It is opened first, so that a bad place for either costs no answer."""
    if out.is_dir():
        raise InputError(f"The page must be a file, but {out} is a folder.")
    return Journal(out.with_suffix(".answers.jsonl"), model, version, fresh)


def audit_cases(
    subject: str, predict: Callable[..., Any], cases: Cases, journal: Journal, **options: Any
) -> Audit:
    if journal.answers and options["verbose"]:
        say(f"Reusing the {len(journal.answers):,} answers in {journal.path}.")
    try:
        audit = conduct(subject, lambda x: predict(*x.values()), cases, journal=journal, **options)
    except BaseException as error:
        if journal.answers:
            error.add_note(
                f"{len(journal.answers):,} answers are saved in {journal.path}. Repeat the audit "
                "to go on."
            )
        raise
    journal.finish()
    return audit


def advice(audit: Audit, size: int) -> list[tuple[str, str]]:
    """For a model that we cannot train."""
    found = []
    if audit.verdict == "shortcut":
        reason = (
            "Do not rely on the model in those groups where the answers may differ from the usual. "
            "To mend it, train on more examples with the rare answers, or against the shortcut "
            "with an objective such as cvljax.counterfactual.Rival."
        )
        found.append((reason, ""))
    if is_sample(audit, size) and any(x["verdict"] == "too little data" for x in audit.groups):
        return [*found, ("To judge more groups, raise the budget.", "")]
    return found + more_data(audit)


def audit_model(
    predict: Callable[..., Any],
    inputs: Mapping[str, Any],
    *,
    labels: Any = None,
    groups: Any = None,
    out: Location = "audit.html",
    budget: int | None = BUDGET,
    batch: int = BATCH,
    partners: int = PARTNERS,
    seed: int = 0,
    needs: Collection[str] | None = None,
    clusters: Any = None,
    version: str | None = None,
    verbose: bool = True,
) -> Audit:
    """Audit a function for shortcuts, as `cvljax.counterfactual.audit` does, and write the page.

    Each answer is saved at once in NAME.answers.jsonl, beside the page. If the audit is stopped or
    the function fails, the same call goes on from there.

    Args:
        predict: Takes one list per entry of `inputs`, in order, and returns a list of answers.
        inputs: Such as `{"question": texts, "image": paths}`. `predict` gets the items as given.
        labels: Each example's right answer, or a list of several people's. Letter case, a final
            full stop, a leading article and "two" for 2 make no difference.
        groups: Each example's group, or a dictionary of such lists. By default they are the types
            of answer and of question, if an input is named "question".
        out: The page.
        budget: The most inputs to ask, saved answers included; `None` for no limit.
        batch: The most inputs per call.
        partners: Replacements per example and input.
        seed: Draws them.
        needs: As for `cvljax.counterfactual.audit`.
        clusters: As for `cvljax.counterfactual.audit`.
        version: Any name for these weights. With it, a finished audit's answers serve later calls
            too, such as one with a larger budget.
        verbose: Whether to show a progress bar and the findings, on standard error.
    """
    cases, page = _cases(inputs, labels, groups), Path(out).expanduser()
    name = getattr(predict, "__name__", type(predict).__name__)
    journal = open_journal(page, f"{name} {version or ''}".strip(), version or uuid.uuid4().hex)
    options = {"budget": budget, "batch": batch, "partners": partners, "seed": seed}
    subject = "a model" if name == "<lambda>" else name
    audit = audit_cases(
        subject, predict, cases, journal, needs=needs, clusters=clusters, verbose=verbose, **options
    )
    audit = dataclasses.replace(audit, advice=advice(audit, len(next(iter(cases.inputs.values())))))
    audit.write(page)
    if verbose:
        say(f"{audit}\n\nPage: {page}")
    return audit
