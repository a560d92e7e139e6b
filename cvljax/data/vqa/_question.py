"""One question about one image."""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cvljax.data._table import plain_number
from cvljax.data.text import TOKENIZERS
from cvljax.data.vqa._answers import THOUSANDS

ANSWER_TYPES = ("yes/no", "number", "other")


class Question(NamedTuple):
    text: str
    image: str
    """As its file names it, and the image's key once `name_images` has run."""
    answers: tuple[str, ...]
    consensus: str
    answer_type: str
    question_type: str
    identity: int | str | None = None
    """The question_id, as VQA's JSON gives it."""
    more: Mapping[str, str] = {}
    """A table's further columns."""

    @property
    def cells(self) -> Mapping[str, str]:
        """All that questions can be grouped by."""
        return {"question_type": self.question_type, "answer_type": self.answer_type, **self.more}


Splits = dict[str, list[Question]]


def guess_question_type(text: str) -> str:
    """The first two words, for files that give no type."""
    # In ASCII, this is many times faster than the tokenizer.
    words = (
        re.findall(r"\w+", text.lower()) if text.isascii() else TOKENIZERS["unicode"].words(text)
    )
    return " ".join(words[:2])


def guess_answer_type(answer: str) -> str:
    """For files that give no type."""
    if (answer := answer.strip().lower()) in ("yes", "no"):
        return "yes/no"
    is_number = plain_number(answer).isdigit() or re.fullmatch(THOUSANDS, answer)
    return "number" if is_number else "other"


def answered(
    text: str,
    image: str,
    answers: Sequence[str],
    *,
    consensus: str = "",
    answer_type: str = "",
    question_type: str = "",
) -> Question:
    """A question with guesses for whatever its file does not give."""
    consensus = consensus or max(answers, key=answers.count, default="")
    kind = answer_type if answer_type in ANSWER_TYPES else guess_answer_type(consensus)
    given = question_type.strip().lower() or guess_question_type(text)
    return Question(text, image, tuple(answers), consensus, kind, sys.intern(given))
