"""One question about one image."""

import re
from typing import NamedTuple

ANSWER_TYPES = ("yes/no", "number", "other")
IMAGE_SUFFIX = re.compile(r"\.(jpe?g|png|bmp|webp|tiff?)$")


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
    number = re.fullmatch(r"(?:coco_[a-z]+\d{4}_)?0*(\d+)(?:\.0+)?", stem)
    return number[1] if number else stem


def guess_question_type(text: str) -> str:
    """The first two words, for files that give no type."""
    return " ".join(re.findall(r"\w+", text.lower())[:2])


def guess_answer_type(answer: str) -> str:
    """For files that give no type."""
    answer = answer.strip().lower()
    return "yes/no" if answer in ("yes", "no") else "number" if answer.isdigit() else "other"
