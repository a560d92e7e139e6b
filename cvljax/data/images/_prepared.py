"""Labelled images, to and from TFDS."""

import array
import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from cvljax._io.errors import InputError
from cvljax.data._files import File
from cvljax.data._tfds.prepared import LABEL, Content, Feature, Prepared, StoredImage, library
from cvljax.data.images._classed import SPLITS, Classed
from cvljax.data.images._decoding import Source, is_jpeg, open_image
from cvljax.data.images._idx import Images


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


def classed_content(images: Classed) -> Content:
    kinds = library().features

    def examples(split: int) -> Iterator[dict[str, Any]]:
        for row in np.flatnonzero(images.splits == split):
            source = images.source(int(row))
            example = {"image": encode_image(source), "label": int(images.labels[row])}
            if isinstance(source, File):
                example["name"] = source.name.encode(errors="replace")
            yield example

    features = {"image": image_feature(), "label": kinds.ClassLabel(names=images.classes)}
    features |= {"name": kinds.Text()} if isinstance(images.source(0), File) else {}
    return Content(features, {SPLITS[i]: examples(i) for i in np.unique(images.splits)})


def _image_and_label(prepared: Prepared) -> tuple[Feature, Feature]:
    image = prepared.need(("image", "*"), ("image",))
    label = prepared.find(LABEL, ("class", "integer", "text"))
    return image, label or prepared.need((*LABEL, "*"), ("class",))


def read_classed(prepared: Prepared, notes: list[str], *, named: bool) -> Classed | None:
    """Images without a class are left out."""
    image, label = _image_and_label(prepared)
    is_numbered = label.kind == "class" and not (named or prepared.find(("name",), ("text",)))
    read = label._replace(kind="integer") if is_numbered else label
    given, classes, columns = prepared.splits(), dict[str, int](), array.array("q")
    for split, shards in given.items():
        for row in prepared.labelled(shards, label, notes):
            number = classes.setdefault(str(row.get(read)).lower(), len(classes))
            columns.extend((SPLITS.index(split), number, row.index))
    splits, labels, places = np.array(columns, np.int32).reshape(-1, 3).T

    def source(row: int) -> StoredImage:
        return StoredImage(given[SPLITS[splits[row]]], int(places[row]), image)

    stamps = [shards.stamp for shards in given.values()]
    return Classed(splits.astype(np.int8), labels, [*classes], source, stamps) if classes else None


def grey_content(sets: dict[str, Images]) -> Content:
    kinds = library().features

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
