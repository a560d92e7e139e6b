"""One question about one image."""

import re
from collections.abc import Container, Mapping
from typing import NamedTuple

from cvljax._io.errors import InputError

ANSWER_TYPES = ("yes/no", "number", "other")
IMAGE_SUFFIX = re.compile(r"\.(jpe?g|png|bmp|webp|gif|tiff?)$")


class Question(NamedTuple):
    text: str
    image: str
    """An `image_key`."""
    answers: tuple[str, ...]
    consensus: str
    answer_type: str
    question_type: str
    identity: int | str | None = None
    """The question_id, as the file gives it."""


def image_key(name: str | int) -> str:
    """What an image's id and its file name share: 42 for COCO_val2014_000000000042.jpg."""
    stem = IMAGE_SUFFIX.sub("", re.split(r"[/\\]", str(name).strip().lower())[-1])
    number = re.fullmatch(r"(?:coco_[a-z]+\d{4}_)?(\d+)(?:\.0+)?", stem)
    return number[1].lstrip("0") or "0" if number else stem


def guess_question_type(text: str) -> str:
    """The first two words, for files that give no type."""
    return " ".join(re.findall(r"\w+", text.lower())[:2])


def guess_answer_type(answer: str) -> str:
    """For files that give no type."""
    answer = answer.strip().lower()
    return "yes/no" if answer in ("yes", "no") else "number" if answer.isdigit() else "other"


def with_one_answer(text: str, image: str, answer: str) -> Question:
    types = guess_answer_type(answer), guess_question_type(text)
    return Question(text, image_key(image), (answer,), answer, *types)


def require_images(asked: Mapping[str, Question], present: Container[str], place: str) -> None:
    if missing := [key for key in asked if key not in present]:
        raise InputError(
            f"{place} lacks {len(missing):,} of the {len(asked):,} images that have questions. "
            f"The first is {missing[0]}, for {asked[missing[0]].text!r}."
        )
