"""The signal-game task's examples: any labelled images or features, made into games."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax.data import GENERATED, Reading, open_data
from cvljax.data.features import (
    FEATURES,
    Labelled,
    count_copies,
    draw_games,
    generate_concepts,
    hold_out,
    read_features,
)
from cvljax.data.images import (
    CLASSED,
    Classed,
    Encoder,
    describe_classes,
    read_classed,
    read_images,
    read_natural,
)
from cvljax.tasks._data_settings import selection
from cvljax.tasks._resnet import resnet_encoder, resnet_name
from cvljax.train import Data

if TYPE_CHECKING:
    from cvljax.tasks.latent._signal_game import SignalGame

_COPIES = "images are copies of training images, so not unseen"

Sets = dict[str, Labelled]


def load_games(task: "SignalGame", path: Path | None, info: dict[str, Any] | None) -> Data:
    if path is None:
        reading = Reading(GENERATED, selection=selection(task))
        sets = {"train": generate_concepts(task.examples, max(100, task.game_size))}
        fingerprint = _digest(sets)
    else:
        with open_data(path, selection(task)) as reading:
            sets, fingerprint = _read(task, reading)
    place = path or "The generated set"
    if "train" not in sets and info is None:
        raise InputError(f"{place} has no training images, only {' and '.join(sets)} ones.")
    if "train" in sets and len(set(sets["train"].labels)) == len(sets["train"]):
        raise InputError(f"{place}: every training image has a label of its own.")
    given = set(sets)
    # Stored runs keep a given val split as val, even without a test split.
    reading.complete(
        sets, lambda train: hold_out(train, task.held_out), count_copies, _COPIES, keep_val=True
    )
    for name in sorted(sets.keys() - given):
        if count := count_copies(sets[name], sets["train"]):
            reading.notes.append(f"{count:,} {name} {_COPIES}.")
    if info is None:
        mean = sets["train"].features.mean(axis=0, dtype=np.float64)
        info = {"features": len(mean), "mean": mean.tolist() if task.centre else 0.0}
        concepts = [str(label) for label in np.unique(sets["train"].labels)]
        reading.notes.append(describe_classes(concepts, "concepts"))

    splits, drawn = {}, []
    counts = {"train": task.games, "val": task.val_games, "test": task.test_games}
    for seed, (name, count) in enumerate({**counts, "natural": task.test_games}.items()):
        if name in sets:
            features, labels = sets[name].features, sets[name].labels
            kinds = len(np.unique(labels))
            _check(task, f"{place}: the {name} images", features.shape[1], kinds, info)
            unit = Labelled(_unit_length(features, info["mean"]), labels)
            splits[name] = draw_games(unit, count, task.game_size, seed)
            drawn.append(f"{count:,} {name} games from {kinds:,} concepts")
    reading.notes.append(f"Drawing {'; '.join(drawn)}.")
    sizes = {name: len(sets[name]) for name in splits}
    return Data(splits, info, fingerprint, reading.finish(sizes, "images"))


def _check(task: "SignalGame", what: str, width: int, concepts: int, info: dict[str, Any]) -> None:
    if width != info["features"]:
        raise InputError(f"{what} have {width} features, not {info['features']}.")
    if concepts < task.game_size:
        raise InputError(
            f"{what} have {concepts} concepts, too few for games of {task.game_size}. Lower "
            "--game-size. A concept needs two images for one to be held out."
        )


def _read(task: "SignalGame", reading: Reading) -> tuple[Sets, str]:
    """The features by split, and their fingerprint. Features win over images beside them."""
    if (sets := read_features(reading)).keys() - {"natural"}:
        return sets, _digest(sets)
    if (images := read_classed(reading, named=False)) is None:
        raise reading.nothing(f"{FEATURES}; or {CLASSED}")
    natural = read_natural(reading, named=False)
    reading.check()
    sets, fingerprint = _encode(task, images)
    further, more = _encode(task, natural) if natural else ({}, "")
    return sets | further, fingerprint + more


def _encode(task: "SignalGame", images: Classed) -> tuple[Sets, str]:
    def pooled() -> Encoder:
        encode = resnet_encoder(task.weights, "use .npy features")
        return lambda pixels: encode(pixels).mean(axis=1, keepdims=True)

    order, (splits, labels) = images.order, images.columns()
    keys = (f"{splits[place]}/{labels[place]}/{place}" for place in range(len(order)))
    named = dict(zip(keys, map(images.source, order.tolist()), strict=True))
    store = read_images(named, task.image_size, f"{resnet_name(task.weights)} mean", pooled)
    features = store.features[[store.index[name] for name in named]]
    whole = Labelled(features, labels)
    return {str(name): whole.take(splits == name) for name in np.unique(splits)}, store.fingerprint


def _digest(sets: Sets) -> str:
    digest = hashlib.sha256()
    for name in sorted(sets):
        features, labels = sets[name].features, sets[name].labels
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
