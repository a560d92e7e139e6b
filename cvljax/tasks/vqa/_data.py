"""The vqa task's examples: questions joined to the regions of their images."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax.data._files import File, find_files
from cvljax.data._sources import find_images, read_questions, read_region_features
from cvljax.data.images import Source, read_images, to_patches
from cvljax.data.images._regions import Regions
from cvljax.data.text._glove import read_vectors
from cvljax.data.vqa._question import Question, require_images
from cvljax.data.vqa._question_splits import Splits, complete_questions, hold_out
from cvljax.data.vqa._scenes import generate_scenes
from cvljax.data.vqa._vocabulary import encode, list_answers, list_words, tokenize
from cvljax.nn._layers import PatchEncoder
from cvljax.tasks._resnet import resnet_encoder, resnet_name
from cvljax.train import Data

if TYPE_CHECKING:
    from cvljax.tasks.vqa._task import VQA

CELL = 32


@dataclasses.dataclass(frozen=True)
class Examples:
    questions: list[Question]
    columns: dict[str, NDArray[Any]]
    images: NDArray[np.int64]
    regions: Regions
    slots: int

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: NDArray[np.int64]) -> dict[str, Any]:
        text = {name: column[rows] for name, column in self.columns.items()}
        return {**text, **self.look_up(self.images[rows])}

    def look_up(self, images: NDArray[np.int64]) -> dict[str, Any]:
        features, mask = self.regions.gather(images, self.slots)
        return {"regions": features, "region_mask": mask}


def reads_images(task: "VQA") -> bool:
    return not task.blind and task.model != "question-only"


def load(task: "VQA", path: Path | None, info: dict[str, Any] | None) -> Data:
    splits, regions, source, notes = read(task, path, for_training=info is None)
    if task.fraction < 1 and "train" in splits:
        splits["train"] = hold_out(splits["train"], task.fraction)[1]
    initial = {}
    images = {
        name: np.array([regions.index[q.image] for q in questions], np.int64)
        for name, questions in splits.items()
    }
    if info is None:
        info = _describe(task, splits["train"], regions, images["train"], source)
        if task.glove is not None:
            vectors = initial["network.embed.embedding"] = read_vectors(task.glove, info["words"])
            info["embedding"], known = vectors.shape[1], np.isfinite(vectors[:, 0])
            notes.append(
                f"{known.sum():,} of {len(known) - 2:,} words start from {task.glove.name}."
            )
    else:
        require_same_regions(info, source, regions.width, path)

    lengths = [len(tokenize(q.text)) for questions in splits.values() for q in questions]
    if cut := sum(length > task.max_words for length in lengths):
        notes.append(f"{cut:,} questions are cut to {task.max_words} words; see --max-words.")
    width = min(max(*lengths, 1), task.max_words)
    digest = hashlib.sha256(regions.fingerprint.encode())
    examples = {}
    for name, questions in splits.items():
        columns = encode(questions, info["words"], info["answers"], width)
        examples[name] = Examples(questions, columns, images[name], regions, regions.most)
        digest.update("\n".join(question.image for question in questions).encode())
        for column in columns.values():
            digest.update(column.data)
    if path is not None and "test" in examples:
        # What this costs in accuracy is what the model gains from the images.
        shuffled = np.random.default_rng(0).permutation(images["test"])
        examples["test_shuffled"] = dataclasses.replace(examples["test"], images=shuffled)
    return Data(examples, info, digest.hexdigest(), notes, initial=initial)


def _describe(
    task: "VQA", questions: list[Question], regions: Regions, images: NDArray[np.int64], source: str
) -> dict[str, Any]:
    """What the model takes from the training split."""
    answers = list_answers(questions, task.min_answer_count)
    if not answers:
        raise InputError(
            f"No training answer occurs {task.min_answer_count} times. Lower --min-answer-count."
        )
    mean, variance = regions.moments(np.array(list(dict.fromkeys(images.tolist()))))
    # The floor keeps a feature that is almost always zero from being blown up.
    scale = np.sqrt(variance + (0.01 * variance.mean() or 1))
    words = list_words([question.text for question in questions], task.min_word_count)
    moments = {"mean": mean.tolist(), "scale": scale.tolist()}
    return {"source": source, "words": words, "answers": answers, **moments}


def encode_images(task: "VQA", found: Mapping[str, Source]) -> tuple[Regions, str]:
    if task.encoder == "scratch":
        patches = functools.partial(to_patches, patch=PatchEncoder.PATCH)
        size = task.image_size // CELL * PatchEncoder.PATCH
        return read_images(found, size, "patches", lambda: patches), "scratch"
    otherwise = "pass --encoder scratch to train a small image encoder instead"
    resnet = functools.partial(resnet_encoder, task.weights, otherwise)
    return read_images(found, task.image_size, resnet_name(task.weights), resnet), "resnet18"


def read(
    task: "VQA", path: Path | None, for_training: bool
) -> tuple[Splits, Regions, str, list[str]]:
    notes: list[str] = []
    if path is None:
        if task.images is not None:
            raise InputError("--images needs --data, the folder with the questions.")
        splits, regions = generate_scenes(task.examples, task.noise, task.bias)
        source = "generated"
    else:
        with find_files(path) as files:
            given, notes = read_questions(files, path)
            splits, more = complete_questions(
                path,
                given,
                share=task.held_out,
                regroup=task.regroup,
                for_training=for_training,
            )
            notes += more
            if reads_images(task) and task.images is None:
                regions, source = read_regions(task, path, files, splits)
        if reads_images(task) and task.images is not None:
            with find_files(Path(task.images)) as files:
                regions, source = read_regions(task, task.images, files, splits)
    if not reads_images(task):
        regions, source = one_blank_region(splits), "blank"
    return splits, regions, source, notes


def read_regions(task: "VQA", root: Path, files: list[File], splits: Splits) -> tuple[Regions, str]:
    asked = {question.image: question for each in splits.values() for question in each}
    if (regions := read_region_features(files)) is not None:
        require_images(asked, regions.index, str(root))
        return regions, "bottom-up"
    found = find_images(files, list(asked))
    if not found:
        raise InputError(
            f"{root} has no bottom-up TSV and none of the questions' images, such as "
            f"{next(iter(asked))}. Say where they are with --images, or pass --blind."
        )
    require_images(asked, found, str(root))
    return encode_images(task, found)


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
