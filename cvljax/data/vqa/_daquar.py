"""DAQUAR's official text files: each question on a line, and its answer on the next."""

import re

from cvljax._io.errors import InputError
from cvljax.data._files import File
from cvljax.data.vqa._question import Question, with_one_answer

# One question has "in th eimage999".
_IMAGE = re.compile(r"(?i)(?: (?:in|on|of))?(?: (?:the?|this))? e?(image\d+)\b")


def is_daquar(file: File) -> bool:
    return re.fullmatch(r"qa\.894\.raw\.(train|test)\.txt", file.name) is not None


def read_daquar(file: File) -> list[Question]:
    lines, questions = list(file.placed_lines()), []
    for index, (place, text) in list(enumerate(lines))[::2]:
        if not (mentions := list(_IMAGE.finditer(text))):
            raise InputError(f"{place}: expected a question that names its image, such as image3.")
        if index + 1 == len(lines) or _IMAGE.search(answer := lines[index + 1][1]):
            raise InputError(f"{place}: the next line must be this question's answer.")
        named = mentions[-1]
        asked = (text[: named.start()] + text[named.end() :]).strip().rstrip(" ?")
        questions.append(with_one_answer(asked, named[1], answer.strip()))
    if not questions:
        raise InputError(f"{file} has no questions.")
    return questions
