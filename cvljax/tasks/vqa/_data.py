"""The vqa task's examples: questions joined to the regions of their images."""

import dataclasses
import functools
import hashlib
import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax.data import GENERATED, Reading, open_data, vqa
from cvljax.data.images import Regions, read_images, to_patches
from cvljax.data.text import TOKENIZERS, read_vectors, vocabulary_notes
from cvljax.data.vqa import Question, Splits
from cvljax.nn._layers import PatchEncoder
from cvljax.tasks._data_settings import selection
from cvljax.tasks._groups import require_groups
from cvljax.tasks._resnet import resnet_encoder, resnet_name
from cvljax.tasks.vqa import _unseen
from cvljax.tasks.vqa._encoders import LEARNED, image_regions, question_features
from cvljax.train import Data

if TYPE_CHECKING:
    from cvljax.tasks.vqa._task import VQA

CELL, SHUFFLED = 32, "test_shuffled"


@dataclasses.dataclass(frozen=True)
class Examples:
    questions: list[Question]
    columns: dict[str, NDArray[Any]]
    images: NDArray[np.int64]
    regions: Regions
    slots: int
    texts: Regions | None = dataclasses.field(default=None, kw_only=True)
    """The questions' given vectors, whose rows the tokens then count from one."""
    reference: Any = dataclasses.field(default=None, kw_only=True)
    """With --subtract-prior, the batch whose images give the prior."""
    rivals: NDArray[np.float32] | None = dataclasses.field(default=None, kw_only=True)
    """For the method rival, the rivals of each answer."""

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: NDArray[np.int64]) -> dict[str, Any]:
        text = {name: column[rows] for name, column in self.columns.items()}
        words = with_vectors(text["tokens"], self.texts)
        if self.rivals is not None:
            answers, known = best_answers(text)
            text["rivals"] = self.rivals[answers] * known[:, None]
        return {**text, **words, **self.look_up(self.images[rows])}

    def look_up(self, images: NDArray[np.int64]) -> dict[str, Any]:
        features, mask = self.regions.gather(images, self.slots)
        return {"regions": features, "region_mask": mask}


def best_answers(columns: dict[str, NDArray[Any]]) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
    """Each question's answer with the most credit, and whether it has any."""
    scores = columns["scores"]
    return columns["answers"][np.arange(len(scores)), scores.argmax(1)], scores.max(1) > 0


def with_vectors(tokens: NDArray[np.int32], texts: Regions | None) -> dict[str, Any]:
    """What a batch holds of these questions."""
    if texts is None:
        return {"tokens": tokens}
    # The model masks what padding reads.
    return {"tokens": tokens, "word_features": texts.features[np.asarray(tokens) - 1]}


def to_tokens(task: "VQA", texts: Regions, asked: list[str]) -> tuple[NDArray[np.int32], int]:
    """The questions as rows of `texts`, and how many of them are cut."""
    own = np.array([texts.index[text] for text in asked], np.int64)
    starts, counts = texts.offsets[own, None], np.diff(texts.offsets)[own, None]
    places = np.arange(min(texts.most, task.max_words))
    tokens = np.where(places < counts, starts + places + 1, vqa.PADDING)
    return tokens.astype(np.int32), int(np.sum(counts > task.max_words))


def read_texts(
    task: "VQA", asked: list[str], info: dict[str, Any] | None, keep: bool = True
) -> tuple[Regions | None, str]:
    """The questions' given vectors, if the task has any, and what they were made by."""
    texts, source = question_features(task, asked, keep)
    source += "" if texts is None else f" vectors of width {texts.width}"
    if info is not None and (before := info.get("word_source", LEARNED)) != source:
        raise InputError(f"The run reads its questions as {before}, but these are {source}.")
    return texts, source


def reads_images(task: "VQA") -> bool:
    return not task.blind and task.model != "question-only"


def load(task: "VQA", path: Path | None, info: dict[str, Any] | None) -> Data:
    splits, regions, source, notes = read(task, path, info)
    require_groups(task, (question.cells for question in vqa.pooled(splits)))
    initial, tokenizer = {}, TOKENIZERS[task.tokenizer]
    images = {
        name: np.array([regions.index[q.image] for q in questions], np.int64)
        for name, questions in splits.items()
    }
    asked = {name: [q.text for q in questions] for name, questions in splits.items()}
    texts, word_source = read_texts(task, list(itertools.chain(*asked.values())), info)
    if info is None:
        info = _describe(task, splits["train"], regions, images["train"], source)
        if path is not None:
            info["trained_on"] = _unseen.remember(splits["train"])
        if texts is not None:
            mean, scale = _moments(texts, [texts.index[text] for text in asked["train"]])
            given = {"word_source": word_source, "word_mean": mean, "word_scale": scale}
            info |= {**given, "words": info["words"][: vqa.UNKNOWN + 1]}
        if task.glove is not None:
            vectors = read_vectors(task.glove, info["words"], tokenizer)
            initial["network.embed.embedding"] = vectors
            info["embedding"], known = vectors.shape[1], np.isfinite(vectors[:, 0])
            notes.append(
                f"{known.sum():,} of {len(known) - 2:,} words start from {task.glove.name}."
            )
    else:
        require_same_regions(info, source, regions.width, path)

    words = {name: [tokenizer.words(q.text) for q in each] for name, each in splits.items()}
    lengths = list(map(len, itertools.chain(*words.values())))
    cut = sum(length > task.max_words for length in lengths) if texts is None else 0
    width = min(max(*lengths, 1), task.max_words)
    digest = hashlib.sha256((regions.fingerprint + (texts.fingerprint if texts else "")).encode())
    examples = {}
    for name, questions in splits.items():
        columns = vqa.encode(questions, info["words"], info["answers"], width, tokenizer)
        if texts is not None:
            columns["tokens"], longer = to_tokens(task, texts, asked[name])
            cut += longer
        examples[name] = Examples(
            questions, columns, images[name], regions, regions.most, texts=texts
        )
        digest.update("\n".join(question.image for question in questions).encode())
        for column in columns.values():
            digest.update(column.data)
    if cut:
        notes.append(f"{cut:,} questions are cut to {task.max_words} words; see --max-words.")
    if path is not None:
        flat = {name: itertools.chain(*each) for name, each in words.items()}
        notes += vocabulary_notes(flat, info["words"]) if texts is None else []
        notes.append(_answers_note(examples, info["answers"]))
    if path is not None and "test" in examples:
        # What this costs in accuracy is what the model gains from the images.
        shuffled = np.random.default_rng(0).permutation(images["test"])
        examples[SHUFFLED] = dataclasses.replace(examples["test"], images=shuffled)
    return Data(examples, info, digest.hexdigest(), notes, initial=initial)


def _answers_note(examples: dict[str, Examples], answers: list[str]) -> str:
    shares = {name: 1 - x.columns["scores"].any(axis=1).mean() for name, x in examples.items()}
    listed = ", ".join(f"{share:.1%} of {name}" for name, share in shares.items())
    return f"The model chooses among {len(answers):,} answers. Unknown answers are {listed}."


def _describe(
    task: "VQA", questions: list[Question], regions: Regions, images: NDArray[np.int64], source: str
) -> dict[str, Any]:
    """What the model takes from the training split."""
    answers = vqa.list_answers(questions, task.min_answer_count)
    if not answers:
        raise InputError(
            f"No training answer occurs {task.min_answer_count} times. Lower --min-answer-count."
        )
    mean, scale = _moments(regions, images.tolist())
    words = vqa.list_words(
        [q.text for q in questions], task.min_word_count, TOKENIZERS[task.tokenizer]
    )
    return {"source": source, "words": words, "answers": answers, "mean": mean, "scale": scale}


def _moments(store: Regions, members: list[int]) -> tuple[list[float], list[float]]:
    return standardisation(*store.moments(np.array(list(dict.fromkeys(members)))))


def standardisation(mean: NDArray[Any], variance: NDArray[Any]) -> tuple[list[float], list[float]]:
    # The floor keeps a feature that is almost always zero from being blown up.
    return mean.tolist(), np.sqrt(variance + (0.01 * variance.mean() or 1)).tolist()


def to_regions(task: "VQA", found: vqa.Found, keep: bool = True) -> tuple[Regions, str]:
    """With what they were made by."""
    if isinstance(found, Regions):
        return found, "bottom-up"
    if task.image_model is not None:
        return image_regions(task, found, keep)
    if task.encoder == "scratch":
        patches = functools.partial(to_patches, patch=PatchEncoder.PATCH)
        size = task.image_size // CELL * PatchEncoder.PATCH
        return read_images(found, size, "patches", lambda: patches, keep), "scratch"
    otherwise = "pass --encoder scratch to train a small image encoder instead"
    resnet = functools.partial(resnet_encoder, task.weights, otherwise)
    return read_images(found, task.image_size, resnet_name(task.weights), resnet, keep), "resnet18"


def wants_features(info: dict[str, Any] | None) -> bool:
    """A run that learned from pictures keeps to them, whatever features lie beside them."""
    return info is None or info["source"] == "bottom-up"


def read(
    task: "VQA", path: Path | None, info: dict[str, Any] | None
) -> tuple[Splits, Regions, str, list[str]]:
    """The splits, their images' regions, what those were made by, and notes."""
    chosen, blind = selection(task), not reads_images(task)
    if path is None:
        for flag in ("images", "where", "columns", "natural"):
            if getattr(task, flag):
                raise InputError(f"--{flag} needs --data, the folder with the questions.")
        splits, regions = vqa.generate_scenes(task.examples, task.noise, task.bias)
        splits = _fraction(splits, task.fraction)
        return (
            splits,
            *((one_blank_region(splits), "blank") if blind else (regions, "generated")),
            [],
        )
    if blind and task.images is not None and not task.images.exists():
        chosen = dataclasses.replace(chosen, images=None)
    with open_data(path, chosen) as reading:
        if blind:
            given = vqa.read_questions(reading)
            found: vqa.Found = one_blank_region(given)
        else:
            given, found = vqa.read_about_images(reading, features=wants_features(info))
        if info is None or _is_own(task, given, found, info):
            splits = _completed(task, reading, given, info is None)
        else:
            splits = _unseen.all_held_out(reading, given)
        if task.fraction < 1 and "train" in splits:
            reading.notes.append(f"--fraction keeps {task.fraction:.1%} of the training images.")
        splits = _fraction(splits, task.fraction)
        notes = reading.finish({name: len(each) for name, each in splits.items()}, "questions")
        notes += [] if info is None else _unseen.overlap_notes(splits, info)
        regions, source = to_regions(task, found)
    return splits, regions, "blank" if blind else source, notes


def _completed(task: "VQA", reading: Reading, given: Splits, for_training: bool) -> Splits:
    return vqa.complete_questions(
        reading, given, share=task.held_out, regroup=task.regroup, for_training=for_training
    )


def _is_own(task: "VQA", given: Splits, found: vqa.Found, info: dict[str, Any]) -> bool:
    """Whether it is the data that the run was trained on, which is then split as it was."""
    if "trained_on" in info:
        return _unseen.holds_training(given, info)
    # A run without that record is known by what it took from its training split.
    regions = to_regions(task, found)[0]
    try:
        train = _fraction(_completed(task, Reading(GENERATED), given, True), task.fraction)["train"]
        again = _describe(
            task, train, regions, np.array([regions.index[q.image] for q in train]), ""
        )
    except InputError:
        return False
    if (again["answers"], len(again["mean"])) != (info["answers"], len(info["mean"])):
        return False
    close = np.abs(np.subtract(again["mean"], info["mean"])) < 0.01 * np.array(info["scale"])
    return bool(close.all()) and ("word_source" in info or again["words"] == info["words"])


def _fraction(splits: Splits, share: float) -> Splits:
    if share == 1 or "train" not in splits:
        return splits
    return {**splits, "train": vqa.hold_out(splits["train"], share)[1]}


def require_same_regions(info: dict[str, Any], source: str, width: int, place: object) -> None:
    if (info["source"], len(info["mean"])) != (source, width):
        raise InputError(
            f"The run was trained on {info['source']} regions of width {len(info['mean'])}, "
            f"but {place or 'the generated set'} gives {source} regions of width {width}."
        )


def one_blank_region(splits: Splits) -> Regions:
    index = {question.image: 0 for questions in splits.values() for question in questions}
    whole = np.array([[0, 0, 1, 1]], np.float32)
    return Regions(index, np.arange(2), np.zeros((1, 1), np.float32), whole, "blank")
