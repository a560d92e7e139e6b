"""The two VAEs' flat grey images, and pictures of their reconstructions."""

import dataclasses
import hashlib
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from flax import nnx
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax.data import GENERATED, Reading, open_data
from cvljax.data.images import Images, describe_classes, generate_digits, read_grey
from cvljax.train import Data, Split

if TYPE_CHECKING:
    from cvljax.tasks.latent._bit_vae import BitVectorVAE
    from cvljax.tasks.latent._semisup_vae import SemisupVAE

DIGITS = 10
_SHOWN = 12


@dataclasses.dataclass(frozen=True)
class _Pairs:
    """Each unlabelled image with a labelled one, so that a batch holds as many of each."""

    unlabelled: NDArray[np.uint8]
    labelled: Images

    def __len__(self) -> int:
        return max(len(self.unlabelled), len(self.labelled.labels))

    def __getitem__(self, rows: NDArray[np.int64]) -> dict[str, Any]:
        pixels, labels = (x[rows % len(x)] for x in self.labelled)
        unlabelled = self.unlabelled[rows % len(self.unlabelled)]
        return {"image": pixels, "label": labels, "unlabelled": unlabelled}


def flat_images(
    path: Path | None, info: dict[str, Any] | None, generated: int, classes: int
) -> tuple[Images, Images, Reading]:
    """The training and test images at `path`, or generated digits."""
    if path is None:
        reading = Reading(GENERATED)
        train, test = generate_digits(generated, 0), generate_digits(-(-generated // 6), 1)
    else:
        with open_data(path) as reading:
            train, test = read_grey(reading, classes)
    reading.sources["val"] = "the training data"
    train, test = (Images(x.reshape(len(x), -1), y) for x, y in (train, test))
    pixels = train.pixels.shape[1]
    if info is not None and info["pixels"] != pixels:
        raise InputError(f"{path} has {pixels} pixels per image, but the run had {info['pixels']}.")
    return train, test, reading


def load_partly_labelled(
    task: "SemisupVAE", path: Path | None, info: dict[str, Any] | None
) -> Data:
    train, test, reading = flat_images(path, info, task.examples, DIGITS)
    # One fixed split for every seed and method: on MNIST 10,000, 5,000 and 45,000 images.
    order = np.random.default_rng(0).permutation(len(train.labels))
    held = len(order) // 6
    val, labelled, rest = np.split(order, [held, held + round(task.labelled * (len(order) - held))])
    if not (len(val) and len(labelled) and len(rest)):
        raise InputError(
            f"{len(order)} training images, with a share of {task.labelled} labelled, are too "
            "few to make validation, labelled and unlabelled sets."
        )
    notes = reading.notes
    notes.append(describe_classes([str(label) for label in np.unique(train.labels)]))
    notes.append(f"{len(labelled):,} training images are labelled and {len(rest):,} are not.")
    if task.steps <= task.warm_steps:
        notes.append(f"The run ends within the warm start of {task.warm_steps} steps.")
    return Data(
        {
            "train": _Pairs(
                train.pixels[rest], Images(train.pixels[labelled], train.labels[labelled])
            ),
            "val": {"image": train.pixels[val], "label": train.labels[val]},
            "test": {"image": test.pixels, "label": test.labels},
        },
        {"pixels": train.pixels.shape[1]},
        hashlib.sha256(train.pixels.tobytes() + train.labels.tobytes()).hexdigest(),
        reading.finish(
            {"train": len(order) - held, "val": held, "test": len(test.labels)}, "images"
        ),
    )


def load_unlabelled(task: "BitVectorVAE", path: Path | None, info: dict[str, Any] | None) -> Data:
    # The labels are not used, so any byte will do.
    (train, _), (test, _), reading = flat_images(path, info, task.examples, classes=256)
    # The last 5,000 of Fashion-MNIST's 60,000.
    kept = len(train) - len(train) // 12
    if kept == len(train):
        raise InputError(f"{len(train)} training images are too few to hold out a twelfth.")
    val, used = train[kept:][: task.evaluated], test[: task.evaluated]
    scored = len(used[: task.scored])
    reading.notes.append(
        f"Figures are for the first {len(val):,} of {len(train) - kept:,} validation images "
        f"and the first {len(used):,} of {len(test):,} test images. bits_per_dim is for "
        f"the first {scored:,} test images, with {task.samples:,} importance samples each."
    )
    splits = {"train": train[:kept], "val": val, "test": used}
    images = {name: {"image": pixels} for name, pixels in splits.items()}
    notes = reading.finish({"train": kept, "val": len(train) - kept, "test": len(test)}, "images")
    return Data(images, {"pixels": train.shape[1]}, notes=notes, assessed={"test": scored})


def reconstructions(model: Any, split: Split, **options: Any) -> dict[str, NDArray[np.uint8]]:
    """A row of the split's first images, over a row of what `model.reconstruct` makes of them."""
    images = split[np.arange(min(_SHOWN, len(split)))]["image"]
    count, side = len(images), math.isqrt(images.shape[1])
    if side**2 != images.shape[1]:
        return {}
    made = nnx.jit(lambda model, x: model.reconstruct(x, **options))(
        model, np.float32(images / 255)
    )
    rows = np.stack([images, np.round(255 * np.asarray(made)).astype(np.uint8)])
    grid = rows.reshape(2, count, side, side).swapaxes(1, 2).reshape(2 * side, count * side)
    return {"Validation images over their reconstructions": grid}
