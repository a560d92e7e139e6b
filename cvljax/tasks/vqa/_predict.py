"""Answers from a stored vqa run."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from flax import nnx
from numpy.typing import NDArray
from PIL import Image

from cvljax._io.errors import InputError
from cvljax._io.terminal import say
from cvljax.data import plain_name, vqa
from cvljax.data.images import Regions, grid_boxes
from cvljax.data.text import TOKENIZERS
from cvljax.data.vqa import Question
from cvljax.tasks._apply import apply
from cvljax.tasks.vqa import _images
from cvljax.tasks.vqa._data import Examples, read_texts, reads_images, to_tokens
from cvljax.tasks.vqa._model import Answered, Model
from cvljax.train import Trained
from cvljax.train._task import Rows

if TYPE_CHECKING:
    from cvljax.tasks.vqa._task import VQA

_SHOWN, _BATCH = 5, 16


def _is_many(value: Any) -> bool:
    """Whether it is a list or the like, and not one text, path or picture."""
    if isinstance(value, np.ndarray) and value.dtype == np.uint8:
        return value.ndim == 4
    return hasattr(value, "__len__") and not isinstance(value, str | Image.Image)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OneQuestion:
    question: str | None = None
    """The question's text."""
    image: str | Path | None = None
    """An image file, a .npy or .npz file of region features, or an image's id in the data."""
    images: Path | None = None
    """A folder or zip with the images or their region features; by default the run's."""
    weights: Path | None = None
    """Where the image encoder's weights are now."""
    text_weights: Path | None = None
    """Where the text encoder's folder is now."""
    question_features: Path | None = None
    """For a run on your own features of questions, a file that has those asked."""

    def moved(self, task: Any) -> Any:
        """The task, with the paths that this query gives."""
        names = "images", "weights", "text_weights", "question_features"
        paths = {name: Path(x) for name in names if (x := getattr(self, name))}
        return dataclasses.replace(task, **paths)

    def for_own_data(self, task: Any) -> Any:
        """The same, with the run's own files while they exist: those given may hold little."""
        own = {name: getattr(task, name) for name in ("images", "question_features")}
        kept = {name: x for name, x in own.items() if x is None or Path(x).exists()}
        return dataclasses.replace(self.moved(task), **kept)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Query(OneQuestion):
    questions: Path | None = None
    """Or a table with the columns question and image; or VQA's JSON, for the submission format."""
    columns: tuple[str, ...] = ()
    """The table's columns that have no usual name, as ROLE=COLUMN; by default as in training."""
    subtract_prior: float = 0.0
    """How much of the question's prior to take out, such as 0.5. It needs the run's data."""

    def __post_init__(self) -> None:
        # In Python, lists go by either name.
        for plural, single in (("questions", "question"), ("images", "image")):
            if _is_many(value := getattr(self, plural)) and getattr(self, single) is None:
                object.__setattr__(self, single, value)
                object.__setattr__(self, plural, None)


def predict(task: "VQA", trained: Trained, query: Query) -> Rows:
    task = query.moved(task)
    if query.questions is not None:
        if query.question is not None or query.image is not None:
            raise InputError("Give either --questions, or --question with --image.")
        return _for_file(task, trained, query, Path(query.questions).expanduser())
    if _is_many(query.question) or _is_many(query.image):
        return _for_lists(task, trained, query.question, query.image)
    return likeliest(trained, answer(trained.model, prepare(task, trained, query)[0]))


def _for_lists(task: "VQA", trained: Trained, question: Any, image: Any) -> Rows:
    size = len(question if _is_many(question) else image)
    texts, items = (list(x) if _is_many(x) else [x] * size for x in (question, image))
    if len(texts) != len(items):
        raise InputError(f"There are {len(texts):,} questions, but {len(items):,} images.")
    for place, text in enumerate(texts):
        if not isinstance(text, str) or not text.strip():
            raise InputError(f"Question {place} must be text, not {text!r}.")
    if not texts:
        return []
    found = _best_answers(task, trained, *_images.given(task, trained, texts, items))
    names = (os.fspath(x) if isinstance(x, str | os.PathLike) else None for x in items)
    return [
        {"question": text, "image": name, "answer": best, "probability": chance}
        for text, name, (best, chance) in zip(texts, names, found, strict=True)
    ]


def _for_file(task: "VQA", trained: Trained, query: Query, path: Path) -> Rows:
    questions, records, file = vqa.read_asked(path, query.columns or task.columns)
    own = None
    if query.images is None and _images.reads_pictures(trained.info):
        own = _images.beside(file.path, (question.image for question in questions))
    if own is not None:
        found = _best_answers(task, trained, questions, _images.encoded(task, trained.info, own))
    else:
        try:
            keyed, regions = _images.stored(task, trained, questions)
        except InputError as error:
            hint = f"\nPut the images beside {file}, or say where they are with --images."
            raise InputError(str(error) + hint * (query.images is None)) from None
        if query.images is None and reads_images(task) and (root := task.images or trained.data):
            say(f"The images are those of these names in {root}. --images names another folder.")
        found = _best_answers(task, trained, keyed, regions)
    if records is None:
        pairs = zip(questions, found, strict=True)
        return [{"question_id": question.identity, "answer": best} for question, (best, _) in pairs]
    names = {name: name for record in records for name in record}
    for name in (name for name in names if plain_name(name) in ("answer", "probability")):
        while names[name] in names:
            names[name] = f"given_{names[name]}"
        say(f"The model's results are in answer and probability. Your {name} is now {names[name]}.")
    rows = []
    for record, asked, (best, chance) in zip(records, questions, found, strict=True):
        row = {new: record.get(name) for name, new in names.items()}
        # Programs rely on these four, whatever the table calls its columns.
        fixed = {
            "question": asked.text,
            "image": asked.image,
            "answer": best,
            "probability": chance,
        }
        rows.append(row | {name: value for name, value in fixed.items() if name not in row})
    return rows


def examples_of(
    task: "VQA", info: dict[str, Any], questions: list[Question], regions: Regions
) -> Examples:
    images = np.array([regions.index[question.image] for question in questions])
    tokens, texts, cut = tokens_of(task, info, [question.text for question in questions])
    if cut:
        say(f"{cut:,} questions are cut to {task.max_words} words, as in training.")
    return Examples(questions, {"tokens": tokens}, images, regions, regions.most, texts=texts)


def _best_answers(
    task: "VQA", trained: Trained, questions: list[Question], regions: Regions
) -> list[tuple[str, float]]:
    examples = examples_of(task, trained.info, questions, regions)
    found = apply(
        _best, task, trained.model, examples, _BATCH, verbose=len(questions) > 64 * _BATCH
    )
    return [(trained.info["answers"][index], float(chance)) for index, chance in found]


def probabilities(model: Model, logits: jax.Array) -> jax.Array:
    return jax.nn.sigmoid(logits) if model.sigmoid else jax.nn.softmax(logits)


def _best(task: "VQA", model: Model, batch: Any) -> tuple[jax.Array, jax.Array]:
    logits = model(model.encode(batch)).logits
    return logits.argmax(-1), probabilities(model, logits).max(-1)


@nnx.jit
def answer(model: Model, batch: Any) -> Answered:
    return model(model.encode(batch))


def likeliest(trained: Trained, seen: Answered) -> Rows:
    logits = seen.logits[0]
    probs = np.asarray(probabilities(trained.model, logits))
    order = np.argsort(-np.asarray(logits), kind="stable")[:_SHOWN]
    return [{"answer": trained.info["answers"][i], "probability": float(probs[i])} for i in order]


def prepare(
    task: "VQA", trained: Trained, query: OneQuestion
) -> tuple[Any, NDArray[np.float32] | None]:
    """A batch of the one question, and its regions' boxes if they are known."""
    text = query.question
    if not isinstance(text, str) or not (words := TOKENIZERS[task.tokenizer].words(text)):
        raise InputError("Give a question of at least one word, with --question.")
    questions, regions = _images.given(task, trained, [text], [query.image])
    examples = examples_of(task, trained.info, questions, regions)
    pairs = zip(
        words, examples.columns["tokens"][0] if examples.texts is None else (), strict=False
    )
    if unknown := [word for word, token in pairs if token == vqa.UNKNOWN]:
        say(f"The run does not know these words: {', '.join(unknown)}.")
    boxes = grid_boxes(task.grid**2 + 1) if task.tune_image_layers else regions.boxes
    return examples[np.arange(1)], None if np.isnan(boxes).any() else boxes


def tokens_of(
    task: "VQA", info: dict[str, Any], asked: Sequence[str]
) -> tuple[NDArray[np.int32], Regions | None, int]:
    """With any store of given vectors that they refer to, and how many questions are cut."""
    if (texts := read_texts(task, list(asked), info, keep=False)[0]) is not None:
        tokens, cut = to_tokens(task, texts, list(asked))
    else:
        tokenizer = TOKENIZERS[task.tokenizer]
        lengths = [len(tokenizer.words(text)) for text in asked]
        width = min(max(*lengths, 1), task.max_words)
        tokens = vqa.encode_words(asked, info["words"], width, tokenizer)
        cut = sum(length > task.max_words for length in lengths)
    # Few widths, so that a later call seldom compiles.
    width = min(-(-tokens.shape[1] // 32) * 32, task.max_words)
    return np.pad(tokens, [(0, 0), (0, width - tokens.shape[1])]), texts, cut
