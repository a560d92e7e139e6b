"""Turn any VQA data into a changing-priors benchmark."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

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
    prior: float | None = None,
    by: Literal["wording", "question_type", "answer_type"] = "wording",
    favour: Sequence[str] = (),
) -> dict[str, int]:
    """Pool a data set's questions, and split them so that test has other answers than train.

    By default it is done as for VQA-CP (Agrawal et al., 2018). No pair of question type and answer
    is on both sides, but images may be.

    With `prior` the split is by image, into train, test and natural. Each wording favours a random
    half of its answers. Questions are dropped until those answers have the share `prior` in train,
    and the others have it in test. natural keeps all of its images' questions.

    Args:
        data: A file or folder with questions and answers in any format that `vqa` reads.
        out: A new or empty folder. It gets priors.svg, and VQA-CP's four JSON files or with `prior`
            three tables.
        share: About how much of the questions goes to test. With `prior`, how much of the images
            goes to test and natural, which get half each.
        seed: Chooses among the possible splits.
        where: Keeps the records of a table that match each COLUMN=VALUE.
        columns: Names a table's columns, each as ROLE=NAME.
        prior: In (0.5, 1]. A wording whose favoured answers have more than this keeps them all.
        by: With `prior`, what the questions that favour the same answers have in common.
        favour: With `prior`, answers to favour wherever they occur, in place of a random half.

    Returns:
        The number of questions on each side.
    """
    root, folder = Path(data).expanduser(), Path(out).expanduser()
    if not 0 < share < 1:
        raise InputError(f"share must be between 0 and 1, not {share}.")
    favour = [favour] if isinstance(favour, str) else favour
    if prior is None and (favour or by != "wording"):
        raise InputError("--by and --favour are for a skewed split. Give --prior too.")
    if prior is not None and not 0.5 < prior <= 1:
        raise InputError(f"prior must be above 0.5 and at most 1, not {prior}.")
    if by not in vqa.KINDS:
        raise InputError(f"by must be {' or '.join(vqa.KINDS)}, not {by!r}.")
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder. Choose another --out.")
    if folder.resolve().is_relative_to(root.resolve()):
        raise InputError(f"{folder} is inside {root}, which would then hold every question twice.")
    with open_data(root, Selection(where=where, columns=columns)) as reading:
        pooled = vqa.pooled(given := vqa.read_questions(reading))
    for note in reading.finish({name: len(each) for name, each in given.items()}, "questions"):
        say(note)
    if prior is None:
        sides = _as_vqa_cp(pooled, root, share, seed)
        folder.mkdir(parents=True, exist_ok=True)
        for name, questions in sides.items():
            vqa.write_vqa_cp(folder, name, questions)
    else:
        sides, notes = vqa.skew(pooled, prior=prior, share=share, by=by, favour=favour, seed=seed)
        folder.mkdir(parents=True, exist_ok=True)
        vqa.write_skewed(folder, sides)
        for note in notes:
            say(note)
    figure = plot_priors({name: list(map(vqa.group_of, each)) for name, each in sides.items()})
    save(figure, folder / "priors.svg")
    return {name: len(questions) for name, questions in sides.items()}


def _as_vqa_cp(pooled: list[vqa.Question], root: Path, share: float, seed: int) -> vqa.Splits:
    if any(question.identity is None for question in pooled):
        pooled = [question._replace(identity=number) for number, question in enumerate(pooled)]
    for identity, count in collections.Counter(str(q.identity) for q in pooled).most_common(1):
        if count > 1:
            raise InputError(f"{root} has the question_id {identity} in {count} splits.")
    return dict(zip(("train", "test"), vqa.change_priors(pooled, share, seed), strict=True))
