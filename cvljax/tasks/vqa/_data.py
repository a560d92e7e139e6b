"""The vqa task's examples: questions joined to the regions of their images."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax.data._files import File, find_files
from cvljax.data._sources import find_images, read_questions, read_region_features
from cvljax.data.images._images import Source, read_images, to_patches
from cvljax.data.images._regions import Regions
from cvljax.data.text._glove import read_vectors
from cvljax.data.vqa._question import Question, require_images
from cvljax.data.vqa._question_splits import Splits, complete_questions, hold_out
from cvljax.data.vqa._scenes import generate_scenes
from cvljax.data.vqa._vocabulary import encode, list_answers, list_words, tokenize
from cvljax.nn._layers import PatchEncoder
from cvljax.tasks._resnet import resnet_encoder, resnet_name
from cvljax.train import Data, Task
from cvljax.train._task import require_positive, require_range

_CELL = 32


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class VQAData(Task):
    """The settings of the data, and `load`."""

    images: Path | None = None
    """A folder or zip with the images or the bottom-up TSV, if they are not under --data."""
    encoder: Literal["resnet18", "scratch"] = "resnet18"
    """How plain images become regions: a pretrained ResNet-18, or a small trained encoder."""
    weights: Path | None = None
    """A local model.safetensors for the ResNet-18, in place of the download."""
    image_size: int = 160
    """The side that plain images are scaled to. Each 32 pixels give one row of regions."""
    blind: bool = False
    """Give the same network one constant region in place of the image."""
    held_out: float = 0.1
    """The share of the training images for a val or test split that the files lack."""
    regroup: bool = False
    """Pool the given splits and make new ones that share no image."""
    max_words: int = 16
    """The words of a question that are read. A note counts the questions that are longer."""
    min_word_count: int = 2
    """Rarer training words become the unknown word."""
    min_answer_count: int = 2
    """Rarer training answers cannot be predicted, and count as mistakes."""
    glove: Path | None = None
    """A file of word vectors, in GloVe's text format, for the embeddings to start from."""
    fraction: float = 1.0
    """The share of the training images to learn from, with all their questions."""
    examples: int = 12_000
    """How many training questions to generate when there is no data folder."""
    noise: float = 0.42
    """The deviation of the noise on a generated region, whose signal is 1."""
    bias: float | None = 0.8
    """How often a generated question has its favourite answer; None for no favourite."""

    def __post_init__(self) -> None:
        super().__post_init__()
        counts = ("max_words", "min_word_count", "min_answer_count", "examples")
        require_positive(self, "image_size", "held_out", *counts)
        require_range(self, 0, 1, "held_out")
        require_range(self, 0, math.inf, "noise")
        if not 0 < self.fraction <= 1 or not 0 <= (self.bias or 0) <= 1:
            raise InputError("fraction must be in (0, 1], and bias in [0, 1].")
        if self.image_size % _CELL:
            raise InputError(f"image_size must be a multiple of {_CELL}, not {self.image_size}.")

    @property
    def _reads_images(self) -> bool:
        return not self.blind

    def load(self, path: Path | None, info: dict[str, Any] | None) -> Data:
        splits, regions, source, notes = self._read(path, for_training=info is None)
        if self.fraction < 1 and "train" in splits:
            splits["train"] = hold_out(splits["train"], self.fraction)[1]
        initial = {}
        images = {
            name: np.array([regions.index[q.image] for q in questions], np.int64)
            for name, questions in splits.items()
        }
        if info is None:
            info = self._describe(splits["train"], regions, images["train"], source)
            if self.glove is not None:
                vectors = initial["network.embed.embedding"] = read_vectors(
                    self.glove, info["words"]
                )
                info["embedding"], known = vectors.shape[1], np.isfinite(vectors[:, 0])
                notes.append(
                    f"{known.sum():,} of {len(known) - 2:,} words start from {self.glove.name}."
                )
        else:
            require_same_regions(info, source, regions.width, path)

        lengths = [len(tokenize(q.text)) for questions in splits.values() for q in questions]
        if cut := sum(length > self.max_words for length in lengths):
            notes.append(f"{cut:,} questions are cut to {self.max_words} words; see --max-words.")
        width = min(max(*lengths, 1), self.max_words)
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
        self, questions: list[Question], regions: Regions, images: NDArray[np.int64], source: str
    ) -> dict[str, Any]:
        """What the model takes from the training split."""
        answers = list_answers(questions, self.min_answer_count)
        if not answers:
            raise InputError(
                f"No training answer occurs {self.min_answer_count} times. "
                "Lower --min-answer-count."
            )
        mean, variance = regions.moments(np.array(list(dict.fromkeys(images.tolist()))))
        # The floor keeps a feature that is almost always zero from being blown up.
        scale = np.sqrt(variance + (0.01 * variance.mean() or 1))
        words = list_words([question.text for question in questions], self.min_word_count)
        moments = {"mean": mean.tolist(), "scale": scale.tolist()}
        return {"source": source, "words": words, "answers": answers, **moments}

    def _read(
        self, path: Path | None, for_training: bool
    ) -> tuple[Splits, Regions, str, list[str]]:
        notes: list[str] = []
        if path is None:
            if self.images is not None:
                raise InputError("--images needs --data, the folder with the questions.")
            splits, regions = generate_scenes(self.examples, self.noise, self.bias)
            source = "generated"
        else:
            with find_files(path) as files:
                given, notes = read_questions(files, path)
                splits, more = complete_questions(
                    path,
                    given,
                    share=self.held_out,
                    regroup=self.regroup,
                    for_training=for_training,
                )
                notes += more
                if self._reads_images and self.images is None:
                    regions, source = self._read_regions(path, files, splits)
            if self._reads_images and self.images is not None:
                with find_files(Path(self.images)) as files:
                    regions, source = self._read_regions(self.images, files, splits)
        if not self._reads_images:
            regions, source = one_blank_region(splits), "blank"
        return splits, regions, source, notes

    def _read_regions(self, root: Path, files: list[File], splits: Splits) -> tuple[Regions, str]:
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
        return self._encode_images(found)

    def _encode_images(self, found: Mapping[str, Source]) -> tuple[Regions, str]:
        if self.encoder == "scratch":
            patches = functools.partial(to_patches, patch=PatchEncoder.PATCH)
            size = self.image_size // _CELL * PatchEncoder.PATCH
            return read_images(found, size, "patches", lambda: patches), "scratch"
        otherwise = "pass --encoder scratch to train a small image encoder instead"
        resnet = functools.partial(resnet_encoder, self.weights, otherwise)
        return read_images(found, self.image_size, resnet_name(self.weights), resnet), "resnet18"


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
