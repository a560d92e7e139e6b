"""Labelled images, to and from TFDS."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cvljax._errors import InputError
from cvljax.data._cifar import find_cifar, read_class_names
from cvljax.data._class_folders import Classed, find_classed
from cvljax.data._files import File
from cvljax.data._idx import Images, read_mnist
from cvljax.data._images import Source, is_jpeg, open_image
from cvljax.data._tfds import LABEL, Content, Feature, Prepared, StoredImage, library


def image_feature() -> Any:
    return library().features.Image()


def _png(image: Image.Image) -> bytes:
    image.save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def encode_image(source: Source) -> bytes:
    """A JPEG stays as it is. Any other format becomes PNG, which loses nothing."""
    content = source.read()
    image = open_image(source, content)
    return content if is_jpeg(source, content) else _png(image)


def convert_classed(files: list[File], root: Path) -> Content:
    if not (images := find_classed(files, root)):
        raise InputError(
            f"{root} has neither CIFAR's .bin files nor images in one folder per class."
        )
    labels, kinds = sorted({label for _, label, _ in images}), library().features
    # CIFAR's images have no names of their own, and its classes are numbered.
    if numbered := bool(find_cifar(files)):
        labels = [str(number) for number in range(max(map(int, labels)) + 1)]
    names = (numbered and read_class_names(files)) or labels
    numbers = {label: number for number, label in enumerate(labels)}

    def examples(split: str) -> Iterator[dict[str, Any]]:
        for (own, label, name), source in images.items():
            if own == split:
                example = {"image": encode_image(source), "label": numbers[label]}
                yield example if numbered else {**example, "name": name.encode(errors="replace")}

    features = {"image": image_feature(), "label": kinds.ClassLabel(names=names)}
    features |= {} if numbered else {"name": kinds.Text()}
    return Content(features, {split: examples(split) for split in sorted({k[0] for k in images})})


def _image_and_label(prepared: Prepared) -> tuple[Feature, Feature]:
    image = prepared.need(("image", "*"), ("image",))
    label = prepared.find(LABEL, ("class", "integer", "text"))
    return image, label or prepared.need((*LABEL, "*"), ("class",))


def read_classed(prepared: Prepared, notes: list[str], *, named: bool) -> Classed:
    """As `find_classed`. Images without a class are left out."""
    (image, label), name = _image_and_label(prepared), prepared.find(("name",), ("text",))
    images: Classed = {}
    for split, shards in prepared.splits().items():
        for row in prepared.labelled(shards, label, notes):
            value = row.get(label)
            if label.kind == "class" and not (named or name):
                value = row.get(label._replace(kind="integer"))
            key = split, str(value).lower(), row.get(name) if name else f"{row.index:09}"
            key = (*key[:2], f"{key[2]}/{row.index}") if key in images else key
            images[key] = StoredImage(shards, row.index, image)
    return images


def convert_idx(files: list[File], root: Path) -> Content:
    sets, kinds = read_mnist(files, root, 256), library().features

    def examples(images: Images) -> Iterator[dict[str, Any]]:
        for pixels, label in zip(*images, strict=True):
            yield {"image": _png(Image.fromarray(pixels)), "label": int(label)}

    features = {
        "image": kinds.Image(shape=(*sets["train"].pixels.shape[1:], 1)),
        "label": kinds.ClassLabel(num_classes=max(int(x.labels.max()) for x in sets.values()) + 1),
    }
    return Content(features, {split: examples(images) for split, images in sets.items()})


def read_grey(prepared: Prepared, classes: int) -> Sequence[Images]:
    """The training and test images, which must all have one size."""
    image, label = _image_and_label(prepared)[0], prepared.need((*LABEL, "*"), ("class", "integer"))
    splits, sets, size = prepared.splits(), [], None
    if "train" not in splits or len(splits) < 2:
        raise InputError(f"{prepared.folder} needs a train split, and a test or validation one.")
    for shards in (splits["train"], splits.get("test") or splits["val"]):
        pixels, labels = [], []
        for row in shards:
            opened = open_image(StoredImage(shards, row.index, image), row.get(image))
            if opened.size != (size := size or opened.size):
                raise InputError(
                    f"{row}: the image's size is {opened.size}, unlike the first's {size}."
                )
            if not 0 <= (number := row.get(label._replace(kind="integer"))) < classes:
                raise InputError(f"{row}: label {number} is not in 0 to {classes - 1}.")
            pixels.append(np.asarray(opened.convert("L")))
            labels.append(number)
        sets.append(Images(np.stack(pixels), np.array(labels, np.int32)))
    return sets
