"""Tables with a question, an image and an answer in each row."""

import functools
from collections.abc import Callable, Sequence

from cvljax.data._files import File
from cvljax.data._reading import NATURAL, Reading
from cvljax.data._split_names import mention
from cvljax.data._table import ITEMS, TableRow, chosen_names, find_header, plain_label, renamed
from cvljax.data._table_splits import read_tables
from cvljax.data.images import FileIndex
from cvljax.data.vqa._question import Question, Splits, answered

IMAGE_COLUMNS = (
    *("image_id", "image", "image_name", "img_name", "image_path", "img_path", "image_file"),
    *("image_filename", "file_name", "filename", "file", "path", "img", "imageid", "img_id"),
    *("picture", "photo"),
)
COLUMNS = {
    "question": ("questions", "query"),
    "image": IMAGE_COLUMNS,
    "answer": ("answers", "multiple_choice_answer", "label"),
}
OTHER_SPLITS = ("balanced",)
SKEWED = {split: f"skewed_{split}.json" for split in ("train", "test", NATURAL)}
"""The files of `cvljax split --prior`. No other file is natural by its name alone."""


def is_question_table(file: File, reading: Reading) -> bool:
    """Whether its header has two of the columns at least."""
    own = renamed(reading)
    chosen = chosen_names(find_header(file, COLUMNS, own).names, COLUMNS, own)
    return sum(map(bool, chosen.values())) > 1


def read_question_tables(reading: Reading, tables: Sequence[File]) -> Splits:
    """The questions, with each image as the table names it."""
    natural = not reading.natural and any(table.name == SKEWED[NATURAL] for table in tables)
    splits = read_tables(
        reading,
        tables,
        COLUMNS,
        lists=["answer"],
        optional=["question_type"],
        others=(*OTHER_SPLITS, NATURAL) if natural else OTHER_SPLITS,
        drop_unlabelled=True,
    )
    pictures = functools.cache(lambda: FileIndex(reading.files, reading.root))
    nested = {table for table in tables if len(reading.path_of(table)) > 1}

    # Where each split's folder has its own images, a missing one is not another folder's.
    folders = {table: tuple(reading.path_of(table)[:-1]) for table in nested}
    apart = {folder: table for table, folder in folders.items() if mention(folder[-1])}

    def locate(name: str, table: File | None) -> str:
        if table is None or table not in nested:
            return name
        return pictures().beside(name, table, apart.values() if folders[table] in apart else ())

    return {name: [_question(row, locate) for row in rows] for name, rows in splits.items()}


def _question(row: TableRow, locate: Callable[[str, File | None], str]) -> Question:
    text, image, listed = row.fields
    answers = listed.split(ITEMS)
    if len(answers) == 1:
        plain_label(listed, row.place, "answer")
    given = {name: row.more[name] for name in ("question_type",) if name in row.more}
    return answered(text, locate(image, row.file), answers, **given)._replace(more=row.more)
