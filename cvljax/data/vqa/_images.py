"""Joining questions to their images: picture files, region features, or a TFDS data set."""

import dataclasses
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from cvljax._io.errors import InputError, MissingError
from cvljax.data._files import File
from cvljax.data._reading import Reading
from cvljax.data._table import renamed
from cvljax.data.images import FileIndex, ImageIndex, Regions, Source, is_image
from cvljax.data.vqa._features import find_features, read_features
from cvljax.data.vqa._question import Splits
from cvljax.data.vqa._splits import pooled
from cvljax.data.vqa._table import IMAGE_COLUMNS


class Images(NamedTuple):
    """What a folder has for the questions to be about."""

    known: ImageIndex[Any]
    """Of pictures, or of places in `regions`."""
    regions: Regions | None = None


def find_images(reading: Reading, *, features: bool = True) -> Images:
    """Region features if there are any, and otherwise pictures; the reverse without `features`."""
    pictures = list(filter(is_image, reading.files))
    files = find_features(reading, lenient=features and not pictures)
    if files and (features or not pictures):
        reading.use(files)
        reading.skip(pictures, "region features are read instead")
        regions = read_features(files, reading)
        return Images(ImageIndex(regions.index), regions)
    return Images(FileIndex(pictures, reading.root))


def _best_column(reading: Reading, splits: Splits, index: ImageIndex[Any]) -> Splits:
    """A table may have a number as its image_id, and the file's name in another column."""
    questions = pooled(splits)
    others = [name for name in IMAGE_COLUMNS if name in questions[0].more]
    others = [name for name in others if all(q.more.get(name) for q in questions)]
    if not others or "image" in renamed(reading):
        return splits

    def share_found(column: str | None) -> float:
        names = {q.more[column] if column else q.image for q in questions}
        try:
            return len(index.match(names, []).by_name()) / len(names)
        except InputError:  # Its names are ambiguous.
            return 0

    if (best := max([None, *others], key=share_found)) is None:
        return splits
    reading.notes.append(f"The images are found by the column {best}.")
    return {s: [q._replace(image=q.more[best]) for q in each] for s, each in splits.items()}


def name_images(
    reading: Reading,
    splits: Splits,
    images: Images,
    *,
    needed: bool = True,
    moved: bool = True,
    keys: Container[str] = (),
) -> tuple[Splits, dict[str, Any]]:
    """The questions with their images' keys, and by key what `images` has for them.

    If the images are not `needed`, they only tell which of a table's columns names them.
    With `moved`, they are found even if all their folders have been renamed. Names among `keys`
    are keys already, and stay as they are.
    """
    splits = _best_column(reading, splits, images.known)
    index = images.known if needed else ImageIndex({})
    matched = index.match(
        {question.image for question in pooled(splits)}, reading.notes if moved else None
    )
    holder = reading.images or reading
    holder.use(each for each in matched.found.values() if isinstance(each, File))
    why = "no question is about it" if needed else "the model reads no images"
    holder.skip([file for file in holder.files if holder.is_open(file) and is_image(file)], why)
    if needed:
        asked = {question.image: question.text for question in pooled(splits)}
        require_images(asked, matched.by_name(), holder.root)
    key = {name: name if name in keys else own for name, own in matched.keys.items()}
    found = {key[name]: each for name, each in matched.by_name().items()}
    keyed = {s: [q._replace(image=key[q.image]) for q in each] for s, each in splits.items()}
    return keyed, {name: found[name] for name in sorted(found)}


def require_images(asked: Mapping[str, str], present: Mapping[str, Any], place: object) -> None:
    """`asked` has a question for each image's name."""
    missing = [name for name in asked if name not in present]
    if missing and not present and len(asked) > 1:
        raise MissingError(
            f"{place} has no region features and none of the questions' images, such as "
            f"{missing[0]}. Say where they are with --images, or pass --blind."
        )
    if missing:
        raise MissingError(
            f"{place} lacks {len(missing):,} of the {len(asked):,} images that have questions. "
            f"The first is {missing[0]}, for {asked[missing[0]]!r}."
        )


def with_keys(images: Images, found: Mapping[str, Any]) -> Regions | Mapping[str, Source]:
    """The images' regions under their keys, or else the pictures."""
    return dataclasses.replace(images.regions, index=dict(found)) if images.regions else found
