"""The signal-game task's examples: any labelled images or features, made into games."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
from cvljax.train import Data

if TYPE_CHECKING:
    from cvljax.tasks.latent._signal_game import SignalGame

_SPLITS = ("train", "val", "test")

Sets = dict[str, Labelled]


def load_games(task: "SignalGame", path: Path | None, info: dict[str, Any] | None) -> Data:
    notes: list[str] = []
    if path is None:
        sets = {"train": generate_concepts(task.examples, max(100, task.game_size))}
        fingerprint = _digest(sets)
    else:
        with find_files(path) as files:
            sets, fingerprint = _read(task, files, path, notes)
    place = path or "The generated set"
    if "train" not in sets and info is None:
        raise InputError(f"{place} has no training images, only {' and '.join(sets)} ones.")
    if "train" in sets and len(set(sets["train"].labels)) == len(sets["train"].labels):
        raise InputError(f"{place}: every training image has a label of its own.")
    for name in ("test", "val") if "train" in sets else ():
        if name not in sets:
            sets["train"], sets[name] = hold_out(sets["train"], task.held_out)
    if info is None:
        mean = sets["train"].features.mean(axis=0, dtype=np.float64)
        info = {"features": len(mean), "mean": mean.tolist() if task.centre else 0.0}

    splits, sizes = {}, []
    for seed, (name, count) in enumerate(
        zip(_SPLITS, (task.games, task.val_games, task.test_games), strict=True)
    ):
        if name in sets:
            features, labels = sets[name]
            concepts = len(np.unique(labels))
            _check(task, f"{place}: the {name} images", features.shape[1], concepts, info)
            unit = Labelled(_unit_length(features, info["mean"]), labels)
            splits[name] = draw_games(unit, count, task.game_size, seed)
            sizes.append(f"{name} games from {len(labels):,} images of {concepts:,} concepts")
    return Data(
        splits, info, fingerprint, [*notes, f"Drawing {'; '.join(sizes)}.", *_repeats(sets)]
    )


def _check(task: "SignalGame", what: str, width: int, concepts: int, info: dict[str, Any]) -> None:
    if width != info["features"]:
        raise InputError(f"{what} have {width} features, not {info['features']}.")
    if concepts < task.game_size:
        raise InputError(
            f"{what} have {concepts} concepts, too few for games of {task.game_size}. Lower "
            "--game-size. A concept needs two images for one to be held out."
        )


def _read(task: "SignalGame", files: list[File], root: Path, notes: list[str]) -> tuple[Sets, str]:
    """The features by split, and their fingerprint. Features win over images beside them."""
    if sets := read_labelled_features(files, root, notes):
        return sets, _digest(sets)
    if images := read_classed(files, root, notes, named=False):
        return _encode(task, images)
    raise InputError(
        f"{root} has nothing that signal-game reads: ours_images_single_sm0.h5 with its "
        ".objects file, .npy features with labels, CIFAR's .bin files, or images in one "
        "folder per concept."
    )


def _encode(task: "SignalGame", images: Classed) -> tuple[Sets, str]:
    def pooled() -> Encoder:
        encode = resnet_encoder(task.weights, "use .npy features")
        return lambda pixels: encode(pixels).mean(axis=1, keepdims=True)

    order = images.order
    splits = np.array(SPLITS)[images.splits[order]]
    labels = np.array(images.classes)[images.labels[order]]
    keys = (f"{splits[place]}/{labels[place]}/{place}" for place in range(len(order)))
    named = dict(zip(keys, map(images.source, order.tolist()), strict=True))
    store = read_images(named, task.image_size, f"{resnet_name(task.weights)} mean", pooled)
    features = store.features[[store.index[name] for name in named]]
    sets = {s: Labelled(features[splits == s], labels[splits == s]) for s in _SPLITS if s in splits}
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
