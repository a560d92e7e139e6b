"""The signal-game task's examples: any labelled images or features, made into games."""

import dataclasses
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax.data._files import File, find_files
from cvljax.data._sources import read_classed, read_labelled_features
from cvljax.data.features._games import draw_games, generate_concepts, hold_out
from cvljax.data.features._labelled import Labelled
from cvljax.data.images import Encoder, read_images
from cvljax.data.images._classed import SPLITS, Classed
from cvljax.tasks._resnet import resnet_encoder, resnet_name
from cvljax.train import Data, Task
from cvljax.train._task import require_positive, require_range

_SPLITS = ("train", "val", "test")

Sets = dict[str, Labelled]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SignalData(Task):
    """The settings of the data, and `load`."""

    game_size: int = 16
    """The images in a game, each of another concept."""
    games: int = 200_000
    """How many training games are drawn. A longer run repeats them."""
    val_games: int = 2048
    """How many validation games are drawn."""
    test_games: int = 10_000
    """How many test games are drawn."""
    held_out: float = 0.1
    """The share of each concept's training images for a val or test split that the files lack."""
    centre: bool = True
    """Subtract the training images' mean before scaling features to unit length."""
    weights: Path | None = None
    """A local model.safetensors for the ResNet-18, in place of the download."""
    image_size: int = 96
    """The side that plain images are scaled to for the ResNet-18. On a CPU, less is no faster."""
    examples: int = 6000
    """How many images' features to generate when there is no data folder."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "games", "val_games", "test_games", "held_out", "examples")
        require_range(self, 0, 1, "held_out")
        require_range(self, 2, 2**16, "game_size")
        require_range(self, 32, 2**12, "image_size")

    def load(self, path: Path | None, info: dict[str, Any] | None) -> Data:
        notes: list[str] = []
        if path is None:
            sets = {"train": generate_concepts(self.examples, max(100, self.game_size))}
            fingerprint = _digest(sets)
        else:
            with find_files(path) as files:
                sets, fingerprint = self._read(files, path, notes)
        place = path or "The generated set"
        if "train" not in sets and info is None:
            raise InputError(f"{place} has no training images, only {' and '.join(sets)} ones.")
        if "train" in sets and len(set(sets["train"].labels)) == len(sets["train"].labels):
            raise InputError(f"{place}: every training image has a label of its own.")
        for name in ("test", "val") if "train" in sets else ():
            if name not in sets:
                sets["train"], sets[name] = hold_out(sets["train"], self.held_out)
        if info is None:
            mean = sets["train"].features.mean(axis=0, dtype=np.float64)
            info = {"features": len(mean), "mean": mean.tolist() if self.centre else 0.0}

        splits, sizes = {}, []
        for seed, (name, count) in enumerate(
            zip(_SPLITS, (self.games, self.val_games, self.test_games), strict=True)
        ):
            if name in sets:
                features, labels = sets[name]
                concepts = len(np.unique(labels))
                self._check(f"{place}: the {name} images", features.shape[1], concepts, info)
                unit = Labelled(_unit_length(features, info["mean"]), labels)
                splits[name] = draw_games(unit, count, self.game_size, seed)
                sizes.append(f"{name} games from {len(labels):,} images of {concepts:,} concepts")
        return Data(
            splits, info, fingerprint, [*notes, f"Drawing {'; '.join(sizes)}.", *_repeats(sets)]
        )

    def _check(self, what: str, width: int, concepts: int, info: dict[str, Any]) -> None:
        if width != info["features"]:
            raise InputError(f"{what} have {width} features, not {info['features']}.")
        if concepts < self.game_size:
            raise InputError(
                f"{what} have {concepts} concepts, too few for games of {self.game_size}. Lower "
                "--game-size. A concept needs two images for one to be held out."
            )

    def _read(self, files: list[File], root: Path, notes: list[str]) -> tuple[Sets, str]:
        """The features by split, and their fingerprint. Features win over images beside them."""
        if sets := read_labelled_features(files, root, notes):
            return sets, _digest(sets)
        if images := read_classed(files, root, notes, named=False):
            return self._encode(images)
        raise InputError(
            f"{root} has nothing that signal-game reads: ours_images_single_sm0.h5 with its "
            ".objects file, .npy features with labels, CIFAR's .bin files, or images in one "
            "folder per concept."
        )

    def _encode(self, images: Classed) -> tuple[Sets, str]:
        def pooled() -> Encoder:
            encode = resnet_encoder(self.weights, "use .npy features")
            return lambda pixels: encode(pixels).mean(axis=1, keepdims=True)

        order = images.order
        splits = np.array(SPLITS)[images.splits[order]]
        labels = np.array(images.classes)[images.labels[order]]
        keys = (f"{splits[place]}/{labels[place]}/{place}" for place in range(len(order)))
        named = dict(zip(keys, map(images.source, order.tolist()), strict=True))
        store = read_images(named, self.image_size, f"{resnet_name(self.weights)} mean", pooled)
        features = store.features[[store.index[name] for name in named]]
        sets = {
            s: Labelled(features[splits == s], labels[splits == s]) for s in _SPLITS if s in splits
        }
        return sets, store.fingerprint


def _repeats(sets: Sets) -> Iterator[str]:
    seen = {hash(row.tobytes()) for row in sets["train"].features} if "train" in sets else set()
    for name in sorted(set(sets) - {"train"}):
        if count := sum(hash(row.tobytes()) in seen for row in sets[name].features):
            yield f"{count:,} of the {name} images are copies of training images, so not unseen."


def _digest(sets: Sets) -> str:
    digest = hashlib.sha256()
    for name, (features, labels) in sorted(sets.items()):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(features).data)
        digest.update(np.unique(labels, return_inverse=True)[1].astype("<i8").data)
    return digest.hexdigest()


def _unit_length(features: NDArray[np.float32], mean: Any) -> NDArray[np.float32]:
    centred = features - np.asarray(mean, np.float32)
    # The sum in float64, as the squares of large features overflow float32.
    lengths = np.sqrt(np.einsum("ij,ij->i", centred, centred, dtype=np.float64))[:, None]
    centred /= np.where(lengths > 0, lengths, 1)
    return centred
