"""Turn any VQA data into a changing-priors benchmark."""

import collections
from collections.abc import Sequence
from pathlib import Path

from cvljax._io.errors import InputError
from cvljax._io.storage import Location
from cvljax._io.terminal import say
from cvljax.data import Selection, open_data, vqa
from cvljax.report._plots import save
from cvljax.report._priors import plot_priors


def split_by_priors(
    data: Location,
    out: Location,
    *,
    share: float = 1 / 3,
    seed: int = 0,
    where: Sequence[str] = (),
    columns: Sequence[str] = (),
) -> dict[str, int]:
    """Pool a data set's questions, and split them as VQA-CP was (Agrawal et al., 2018).

    No pair of question type and answer is on both sides. Images may be.

    Args:
        data: A folder with questions and answers in any format that `vqa` reads.
        out: A new or empty folder. It gets VQA-CP's four JSON files, and priors.svg.
        share: About how much of the questions goes to test.
        seed: Chooses among the possible splits.
        where: Keeps the records of a table that match each COLUMN=VALUE.
        columns: Names a table's columns, each as ROLE=NAME.

    Returns:
        The number of questions on each side.
    """
    root, folder = Path(data).expanduser(), Path(out).expanduser()
    if not 0 < share < 1:
        raise InputError(f"share must be between 0 and 1, not {share}.")
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder. Choose another --out.")
    if folder.resolve().is_relative_to(root.resolve()):
        raise InputError(f"{folder} is inside {root}, which would then hold every question twice.")
    with open_data(root, Selection(where=where, columns=columns)) as reading:
        pooled = vqa.pooled(given := vqa.read_questions(reading))
    for note in reading.finish({name: len(each) for name, each in given.items()}, "questions"):
        say(note)
    if any(question.identity is None for question in pooled):
        pooled = [question._replace(identity=number) for number, question in enumerate(pooled)]
    for identity, count in collections.Counter(str(q.identity) for q in pooled).most_common(1):
        if count > 1:
            raise InputError(f"{root} has the question_id {identity} in {count} splits.")
    sides = dict(zip(("train", "test"), vqa.change_priors(pooled, share, seed), strict=True))
    folder.mkdir(parents=True, exist_ok=True)
    for name, questions in sides.items():
        vqa.write_vqa_cp(folder, name, questions)
    figure = plot_priors({name: list(map(vqa.group_of, each)) for name, each in sides.items()})
    save(figure, folder / "priors.svg")
    return {name: len(questions) for name, questions in sides.items()}
