"""The examples of an audit, and how an answer to one is scored."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from PIL import Image

from cvljax._io.errors import InputError
from cvljax.counterfactual._audit.verdicts import plain
from cvljax.data import plain_name, vqa

Shown = str | Image.Image


@dataclasses.dataclass(frozen=True)
class Cases:
    """Examples, in one order throughout.

    Attributes:
        inputs: As for `cf.audit`.
        answers: Each one's label, or several people's. `None` if there are none.
        groups: By column, each example's value.
        show: From an input's name and some rows to their texts or pictures.
        notes: On where they come from.
        questions: Their text and type, if they are questions with labels.
        training: The model's training questions, if they are known.
        labels: Each one's main answer; by default the commonest of its `answers`.
        strict: Whether answers are compared as in training, not as free text.
    """

    inputs: Mapping[str, Any]
    answers: Sequence[Sequence[str]] | None
    groups: Mapping[str, Sequence[Hashable]]
    show: Callable[[str, Sequence[int]], Sequence[Shown]]
    notes: Sequence[str] = ()
    questions: Sequence[vqa.Question] = ()
    training: Sequence[vqa.Question] = ()
    labels: Sequence[str] | None = None
    strict: bool = False

    def __post_init__(self) -> None:
        if self.labels is None and self.answers is not None:
            object.__setattr__(self, "labels", [max(each, key=each.count) for each in self.answers])

    def form(self, answer: Any) -> str:
        return (vqa.as_set if self.strict else vqa.loosely)(plain(answer))

    def credit(self, row: int, answer: Any) -> float:
        """With several people's answers it is VQA's official accuracy."""
        given = (self.answers or ())[row]
        if self.strict:
            return vqa.accuracy(answer, given)
        return vqa.accuracy(self.form(answer), list(map(self.form, given)))


def columns_of(
    cells: Sequence[Mapping[str, str]], names: Sequence[str]
) -> dict[str, Sequence[Hashable]]:
    known = dict.fromkeys(name for each in cells for name in each)
    for name in names:
        if plain_name(name) not in known:
            found = (
                f"the columns are {', '.join(known)}" if known else "the data has no such column"
            )
            raise InputError(f"--group-by {name}: {found}.")
    return {name: [each.get(name, "") for each in cells] for name in map(plain_name, names)}


def question_groups(
    questions: Sequence[vqa.Question], names: Sequence[str] = ()
) -> dict[str, Sequence[Hashable]]:
    """The named columns, and then the types of answer and of question."""
    usual = {"answer_type": [q.answer_type for q in questions]} if questions[0].answers else {}
    usual["question_type"] = [q.question_type for q in questions]
    named = columns_of([q.cells for q in questions], names)
    return named | {name: values for name, values in usual.items() if name not in named}


def choose_splits(splits: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    """By default, all that are held out."""
    if unknown := [name for name in names if name not in splits]:
        raise InputError(f"--split {unknown[0]}: the data has {', '.join(splits)}.")
    return list(dict.fromkeys(names)) or [x for x in splits if x != "train"] or list(splits)


def baselines(cases: Cases, rows: Sequence[int]) -> dict[str, float]:
    """Accuracies from the training labels, or else from those of the other images."""
    labels = cases.labels or []
    source = "training" if cases.training else "these examples"

    def accuracy(guess: Callable[[int], str]) -> float:
        return 100 * sum(cases.credit(row, guess(row)) for row in rows) / len(rows)

    known = [q.consensus for q in cases.training] or [labels[row] for row in rows]
    commonest = collections.Counter(map(cases.form, known)).most_common(1)[0][0]
    spelled = next(label for label in known if cases.form(label) == commonest)
    found = {f"Always “{spelled}”, the commonest answer in {source}": accuracy(lambda _: spelled)}
    if not cases.questions:
        return found

    def keys(question: vqa.Question) -> list[tuple[str, ...]]:
        return [(plain(question.text), "wording"), (question.question_type,), ()]

    seen: dict[Any, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    own: dict[Any, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for question in cases.training or cases.questions:
        for key in keys(question):
            seen[key][question.consensus] += 1
            own[key, question.image][question.consensus] += not cases.training

    def usual(row: int) -> str:
        question = cases.questions[row]
        for key in keys(question):
            # Only an answer that this image has too can lose its rank, so the leaders suffice.
            taken = own[key, question.image]
            leaders = collections.Counter(dict(seen[key].most_common(len(taken) + 1))) - taken
            if leaders:
                return leaders.most_common(1)[0][0]
        return ""

    source = "training" if cases.training else "the other images"
    title = f"The question alone: the usual answer to its wording, or else its type, in {source}"
    return {**found, title: accuracy(usual)}
