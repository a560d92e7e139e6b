"""Answers from a stored vqa run."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from flax import nnx
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax._io.terminal import say
from cvljax.data._files import File, find_files, only
from cvljax.data.features._npy import read_array
from cvljax.data.images._regions import Regions
from cvljax.data.vqa._question import IMAGE_SUFFIX, Question, image_key
from cvljax.data.vqa._vocabulary import UNKNOWN, encode_words, tokenize
from cvljax.data.vqa._vqa_json import read_unanswered
from cvljax.tasks._apply import apply
from cvljax.tasks.vqa._data import (
    Examples,
    encode_images,
    one_blank_region,
    read,
    read_regions,
    reads_images,
    require_same_regions,
)
from cvljax.tasks.vqa._model import Answered, Model
from cvljax.train import Trained
from cvljax.train._task import Rows

if TYPE_CHECKING:
    from cvljax.tasks.vqa._task import VQA

_SHOWN = 5


@dataclasses.dataclass(frozen=True, kw_only=True)
class OneQuestion:
    question: str | None = None
    """The question's text."""
    image: str | Path | None = None
    """An image file, a .npy file of (regions, width) features, or an image's id in the data."""
    images: Path | None = None
    """A folder or zip with the images or the bottom-up TSV; by default the run's."""
    weights: Path | None = None
    """Where the ResNet's weights are now."""

    def moved(self, task: Any) -> Any:
        """The task, with the paths that this query gives."""
        paths = {name: Path(x) for name in ("images", "weights") if (x := getattr(self, name))}
        return dataclasses.replace(task, **paths)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Query(OneQuestion):
    questions: Path | None = None
    """Or a file of questions in VQA's JSON. The answers are then in the submission format."""


def predict(task: "VQA", trained: Trained, query: Query) -> Rows:
    task = query.moved(task)
    if query.questions is None:
        return likeliest(trained, answer(trained.model, prepare(task, trained, query)[0]))
    if query.question is not None or query.image is not None:
        raise InputError("Give either --questions, or --question with --image.")
    with find_files(Path(query.questions)) as files:
        named = [f for f in files if "questions" in f.name and f.name.endswith(".json")]
        if not named and len(files) != 1:
            raise InputError(f"{query.questions} has no JSON file with 'questions' in its name.")
        questions = read_unanswered(only(named or files, "the questions"))
    regions = _stored(task, trained, questions)
    images = np.array([regions.index[question.image] for question in questions])
    tokens = _tokens(task, trained.info, [question.text for question in questions])
    asked = Examples(questions, {"tokens": tokens}, images, regions, regions.most)
    return [
        {"question_id": question.identity, "answer": trained.info["answers"][index]}
        for question, index in zip(questions, apply(_best, task, trained.model, asked), strict=True)
    ]


def _best(task: "VQA", model: Model, batch: Any) -> jax.Array:
    return model(model.encode(batch)).logits.argmax(-1)


@nnx.jit
def answer(model: Model, batch: Any) -> Answered:
    return model(model.encode(batch))


def likeliest(trained: Trained, seen: Answered) -> Rows:
    logits = seen.logits[0]
    probs = np.asarray((jax.nn.sigmoid if trained.model.sigmoid else jax.nn.softmax)(logits))
    order = np.argsort(-np.asarray(logits), kind="stable")[:_SHOWN]
    return [{"answer": trained.info["answers"][i], "probability": float(probs[i])} for i in order]


def prepare(
    task: "VQA", trained: Trained, query: OneQuestion
) -> tuple[Any, NDArray[np.float32] | None]:
    """A batch of the one question, and its regions' boxes if they are known."""
    if not tokenize(query.question or ""):
        raise InputError("Give a question of at least one word, with --question.")
    text, name = str(query.question), "" if query.image is None else str(query.image).strip()
    tokens = _tokens(task, trained.info, [text])
    pairs = zip(tokenize(text), tokens[0], strict=False)
    if unknown := [word for word, token in pairs if token == UNKNOWN]:
        say(f"The run does not know these words: {', '.join(unknown)}.")
    path, boxes = Path(name).expanduser(), None
    if reads_images(task) and path.suffix.lower() == ".npy":
        features = _read_features(path, trained.info)
    else:
        question = Question(text, image_key(name), (), "", "other", "")
        regions = _named_image(task, trained, question, name)
        rows = regions.rows(regions.index[question.image])
        features, boxes = regions.features[rows], regions.boxes[rows]
    mask = np.ones((1, len(features)), bool)
    return {"tokens": tokens, "regions": features[None], "region_mask": mask}, boxes


def _named_image(task: "VQA", trained: Trained, question: Question, name: str) -> Regions:
    """The regions of the file of this name, or else of the stored image that it stands for."""
    if not reads_images(task):
        return _stored(task, trained, [question])
    if not name:
        raise InputError(
            "Give an image file, a .npy file of features or an image's id, with --image."
        )
    path, like_a_file = Path(name).expanduser(), IMAGE_SUFFIX.search(name.lower())
    if path.is_file():
        return _from_file(task, trained.info, path)
    if like_a_file and path.name != name:
        raise InputError(f"{path} does not exist.")
    regions = _stored(task, trained, [question])
    if like_a_file:
        say(f"There is no file {name} here, so this is the data's image {question.image}.")
    return regions


def _tokens(task: "VQA", info: dict[str, Any], texts: list[str]) -> NDArray[np.int32]:
    lengths = [len(tokenize(text)) for text in texts]
    if cut := sum(length > task.max_words for length in lengths):
        say(f"{cut:,} questions are cut to {task.max_words} words, as in training.")
    return encode_words(texts, info["words"], min(max(*lengths, 1), task.max_words))


def _from_file(task: "VQA", info: dict[str, Any], path: Path) -> Regions:
    if info["source"] not in ("resnet18", "scratch"):
        raise InputError(
            f"The run learned from {info['source']} features, which cvljax cannot make from "
            f"{path}. Give --image a .npy file of features, or the id of an image in the data."
        )
    return encode_images(task, {image_key(path.name): File(path)})[0]


def _read_features(path: Path, info: dict[str, Any]) -> NDArray[np.float32]:
    features, width = read_array(File(path)), len(info["mean"])
    if (
        features.dtype.kind not in "fiu"
        or features.ndim != 2
        or features.shape[1] != width
        or not features.size
    ):
        raise InputError(
            f"{path} holds {features.dtype} of shape {features.shape}, but the run needs numbers "
            f"of shape (regions, {width})."
        )
    if not np.isfinite(features).all():
        raise InputError(f"{path} holds NaN or infinity.")
    return features.astype(np.float32)


def _stored(task: "VQA", trained: Trained, questions: list[Question]) -> Regions:
    """The regions of the questions' images, from the run's data or --images."""
    if not reads_images(task):
        return one_blank_region({"": questions})
    if (root := task.images or trained.data) is None:
        regions = read(task, None, for_training=False)[1]
        if missing := [q.image for q in questions if q.image not in regions.index]:
            last = len(regions.index) - 1
            raise InputError(f"The generated images are 0 to {last}, which {missing[0]} is not.")
        return regions
    if not root.exists():
        raise InputError(f"{root} does not exist. Say where the images are now, with --images.")
    with find_files(root) as files:
        regions, source = read_regions(task, root, files, {"": questions})
    require_same_regions(trained.info, source, regions.width, root)
    return regions
