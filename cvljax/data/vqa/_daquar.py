"""DAQUAR's own files: questions with each answer on the next line, and lists of images."""

import re

from cvljax._io.errors import InputError
from cvljax.data._files import File, only
from cvljax.data._reading import Reading
from cvljax.data.images import image_key
from cvljax.data.vqa._question import Question, Splits, answered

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
        questions.append(answered(asked, named[1], [answer.strip()]))
    if not questions:
        raise InputError(f"{file} has no questions.")
    return questions


def find_image_lists(reading: Reading) -> dict[str, File]:
    """The lists that give the official split, if they are there."""
    lists = {}
    for split in ("train", "test"):
        if own := [file for file in reading.files if file.name == f"{split}_images_list.txt"]:
            lists[split] = only(own, f"the {split} images")
            reading.use(own)
    if not lists:
        return lists
    first = next(iter(lists.values()))
    for split in {"train", "test"} - set(lists):
        raise InputError(f"{first} needs {split}_images_list.txt beside it.")
    # The two tables belong together: without one, its split would silently shrink.
    if len(absent := {"data_train.csv", "data_eval.csv"} - {f.name for f in reading.files}) == 1:
        raise InputError(f"{first} needs {absent.pop()}, which is missing.")
    return lists


def split_by_lists(reading: Reading, questions: list[Question], lists: dict[str, File]) -> Splits:
    sides: dict[str, str] = {}
    for split, file in lists.items():
        reading.sources[split] = f"all the files, by {file.name}"
        for place, line in file.placed_lines():
            if sides.setdefault(image_key(line), split) != split:
                raise InputError(f"{place}: {line.strip()} is in {lists['train']} too.")
    splits: Splits = {split: [] for split in lists}
    for question in questions:
        if (key := image_key(question.image)) not in sides:
            raise InputError(
                f"The image {key} has questions, but is in neither {lists['train']} nor "
                f"{lists['test']}."
            )
        splits[sides[key]].append(question)
    for split in splits:
        if not splits[split]:
            raise InputError(f"No question is about an image in {lists[split]}.")
    if unused := len(sides.keys() - {image_key(question.image) for question in questions}):
        reading.notes.append(f"{unused:,} listed images have no question.")
    return splits
