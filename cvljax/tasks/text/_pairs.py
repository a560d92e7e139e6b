"""What the tasks on a premise and a hypothesis share."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from cvljax._io.errors import InputError
from cvljax.audit._cases import Cases, choose_splits, columns_of
from cvljax.audit._conduct import conduct
from cvljax.data.text import TOKENIZERS, Example, read_pairs, tokenize
from cvljax.report._audit import Audit
from cvljax.tasks._apply import likeliest
from cvljax.tasks._data_settings import GroupSettings, selection
from cvljax.tasks.text._text import Info, TextSettings
from cvljax.train._task import Rows

_SIDES = ("premise", "hypothesis")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pairs:
    premise: str | None = None
    """The first sentence."""
    hypothesis: str | None = None
    """The second."""
    file: Path | None = None
    """Or a CSV, TSV or JSONL file with those two fields."""

    def examples(self, task: TextSettings) -> list[Example]:
        texts, tokenizer = (self.premise, self.hypothesis), TOKENIZERS[task.tokenizer]
        if self.file is None and None not in texts:
            sides = zip(texts, _SIDES, strict=True)
            return [Example(tuple(tokenize(str(t), f"--{side}", tokenizer) for t, side in sides))]
        if self.file is None or texts != (None, None):
            raise InputError("Give either --premise with --hypothesis, or --file.")
        if not (pairs := read_pairs(Path(self.file).expanduser(), tokenizer, selection(task))):
            raise InputError(f"{self.file} has no sentences.")
        return pairs


def pair_row(info: Info, example: Example, probs: Any) -> dict[str, Any]:
    texts = (sentence.written for sentence in example.sentences)
    return {**dict(zip(_SIDES, texts, strict=True)), **likeliest(info, probs)}


def audit_pairs(
    task: GroupSettings,
    answer: Callable[[list[Example]], Rows],
    splits: Mapping[str, Any],
    names: Sequence[str] = (),
    **options: Any,
) -> Audit:
    """`Task.audit`, from a function that gives each pair's row of `predict`."""
    chosen = choose_splits(splits, names)
    pairs = [pair for name in chosen for pair in splits[name].examples]
    texts = {side: [x.sentences[i].written for x in pairs] for i, side in enumerate(_SIDES)}
    sentences = {each.written: each for pair in pairs for each in pair.sentences}

    def label(inputs: dict[str, Any]) -> list[str]:
        asked = [
            Example((sentences[a], sentences[b])) for a, b in zip(*inputs.values(), strict=True)
        ]
        return [row["label"] for row in answer(asked)]

    cases = Cases(
        texts,
        [[pair.label] for pair in pairs],
        columns_of([pair.more for pair in pairs], task.group_by),
        lambda side, rows: [texts[side][row] for row in rows],
    )
    # One call, since each would compile for its own lengths.
    limits: Any = {"batch": 9 * len(pairs), **options}
    return conduct(task.method, label, cases, splits=chosen, **limits)
