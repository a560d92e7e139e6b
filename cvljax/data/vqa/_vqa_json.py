"""The question and annotation files of VQA v2 and VQA-CP v2."""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cvljax._io.errors import InputError
from cvljax._io.storage import write_text
from cvljax.data._files import File
from cvljax.data._limits import FIELD_CHARACTERS, TEXT_BYTES, require_within
from cvljax.data.images import image_key
from cvljax.data.vqa._question import ANSWER_TYPES, Question, answered


def _records(file: File, key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record and its place, from a bare list or from the list under `key`."""
    complete = 0

    def shrink(record: dict[str, Any]) -> Any:
        nonlocal complete
        record = {name.lower(): value for name, value in record.items()}
        if "question_id" in record:
            complete += 1
        elif isinstance(record.get("answer"), str):
            # Millions of these dictionaries would take gigabytes.
            return sys.intern(record["answer"])
        return record

    content = file.read(limit=TEXT_BYTES)
    try:
        top = json.loads(content, object_hook=shrink)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{file}, after record {complete}: cut short or not valid JSON ({error})."
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not JSON text: {error}.") from None
    records = top.get(key) if isinstance(top, dict) else top
    if not isinstance(records, list) or not records:
        raise InputError(f'{file} has no records: expected a list, bare or under "{key}".')
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise InputError(f"{file}, record {number}: expected an object with a question_id.")
        yield f"{file}, record {number}", record


def _field(place: str, record: dict[str, Any], name: str, *kinds: type) -> Any:
    value = record.get(name)
    if value is None:
        raise InputError(f"{place}: {name} is missing.")
    if isinstance(value, float) and value.is_integer():  # As pandas may write an id.
        value = int(value)
    if type(value) not in kinds:
        raise InputError(f"{place}: {name} cannot be {repr(value)[:60]}.")
    if value == [] or (isinstance(value, str) and not value.strip()):
        raise InputError(f"{place}: {name} is empty.")
    if isinstance(value, str) and len(value) > FIELD_CHARACTERS:
        require_within(len(value), FIELD_CHARACTERS, "characters", f"{place}: {name}")
    return value


def _by_id(file: File, key: str) -> dict[str, tuple[str, dict[str, Any]]]:
    found: dict[str, tuple[str, dict[str, Any]]] = {}
    for place, record in _records(file, key):
        identity = str(_field(place, record, "question_id", int, str)).strip()
        if identity in found:
            raise InputError(f"{place}: question_id {identity} occurs twice.")
        found[identity] = place, record
    return found


def read_vqa_json(questions: File, annotations: File) -> list[Question]:
    """The questions in their file's order, joined to their annotations by id."""
    asked, annotated = _by_id(questions, "questions"), _by_id(annotations, "annotations")
    joined = []
    for identity, (place, record) in asked.items():
        question = _unanswered(place, record)
        if identity not in annotated:
            raise InputError(f"{place}: question {identity} has no annotation in {annotations}.")
        joined.append(_annotate(question, *annotated.pop(identity)))
    for identity, (place, _) in annotated.items():
        raise InputError(f"{place}: question {identity} is not in {questions}.")
    return joined


def is_vqa_json(file: File) -> bool:
    """Whether it is in this format, rather than a table."""
    start = file.start(2**16).lower()
    return file.name.endswith(".json") and (
        (b'"question_id"' in start and b'"image_id"' in start) or b'"question"' not in start
    )


def read_unanswered(questions: File) -> list[Question]:
    """The questions of a file that may have no annotations."""
    return [_unanswered(*each) for each in _by_id(questions, "questions").values()]


def _unanswered(place: str, record: dict[str, Any]) -> Question:
    text, identity = (
        _field(place, record, "question", str),
        _field(place, record, "question_id", int, str),
    )
    image = str(_field(place, record, "image_id", int, str))
    return Question(text, image, (), "", "other", "", identity)


def _annotate(question: Question, place: str, record: dict[str, Any]) -> Question:
    answers, image = _field(place, record, "answers", list), question.image
    for number, answer in enumerate(answers, 1):
        if not isinstance(answer, str):
            raise InputError(f'{place}: entry {number} of answers has no "answer" that is text.')
    if image_key(record.get("image_id", image)) != image_key(image):
        raise InputError(
            f"{place}: image_id is {record['image_id']}, but the question's is {image}."
        )
    kind = str(record.get("answer_type") or "").strip().lower()
    if kind and kind not in ANSWER_TYPES:
        raise InputError(f"{place}: answer_type {kind!r} is not one of {', '.join(ANSWER_TYPES)}.")
    return answered(
        question.text,
        image,
        answers,
        consensus=str(record.get("multiple_choice_answer") or ""),
        answer_type=kind,
        question_type=str(record.get("question_type") or ""),
    )._replace(identity=question.identity)


def write_vqa_cp(folder: Path, split: str, questions: Sequence[Question]) -> None:
    """The two bare lists of VQA-CP v2. Each question needs its identity."""

    def ids(question: Question) -> dict[str, Any]:
        image = int(question.image) if question.image.isdecimal() else question.image
        return {"question_id": question.identity, "image_id": image}

    def annotation(question: Question) -> dict[str, Any]:
        return {
            **ids(question),
            "question_type": question.question_type,
            "answer_type": question.answer_type,
            "multiple_choice_answer": question.consensus,
            "answers": [{"answer": a, "answer_id": i} for i, a in enumerate(question.answers, 1)],
        }

    for kind, record in {
        "questions": lambda question: {**ids(question), "question": question.text},
        "annotations": annotation,
    }.items():
        lines = ",\n".join(json.dumps(record(question)) for question in questions)
        write_text(folder / f"vqacp_v2_{split}_{kind}.json", f"[\n{lines}\n]\n")
