"""Tables with the columns question, answer and image_id, such as DAQUAR's."""

from cvljax._io.errors import InputError
from cvljax.data._files import File
from cvljax.data._table import names_columns, read_table
from cvljax.data.vqa._question import Question, with_one_answer

COLUMNS = dict.fromkeys(("question", "answer", "image_id"), ())


def is_question_table(file: File) -> bool:
    return file.name.endswith((".csv", ".tsv")) and names_columns(file, COLUMNS)


def read_question_table(file: File) -> list[Question]:
    records = read_table(file, COLUMNS)
    questions = [with_one_answer(text, image, answer) for _, (text, answer, image) in records]
    if not questions:
        raise InputError(f"{file} has a header but no questions.")
    return questions
