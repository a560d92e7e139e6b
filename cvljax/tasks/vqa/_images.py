"""The images that a stored vqa run is asked about: files, pictures, features or stored ones."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from cvljax._io.errors import InputError
from cvljax._io.terminal import say
from cvljax.data import File, open_data, vqa
from cvljax.data.images import (
    ImageIndex,
    Record,
    Regions,
    Source,
    as_pixels,
    in_memory,
    is_image,
    open_image,
    without_suffix,
)
from cvljax.data.vqa import Question
from cvljax.tasks.vqa._data import (
    one_blank_region,
    read,
    reads_images,
    require_same_regions,
    to_regions,
    wants_features,
)
from cvljax.tasks.vqa._encoders import TRANSFORMER
from cvljax.train import Trained

if TYPE_CHECKING:
    from cvljax.tasks.vqa._task import VQA


def reads_pictures(info: dict[str, Any]) -> bool:
    return bool(info["source"].startswith(("resnet18", "scratch", TRANSFORMER)))


def _name(item: Any) -> str | None:
    return os.fspath(item).strip() if isinstance(item, str | os.PathLike) else None


def as_source(item: Any) -> Source | None:
    """A picture in memory or in a file, unless the item is features or an image's id."""
    if isinstance(item, Image.Image | np.ndarray):
        return as_pixels(item)
    path = Path(_name(item) or "").expanduser()
    return File(path) if path.suffix.lower() not in (".npy", ".npz") and path.is_file() else None


def encoded(task: "VQA", info: dict[str, Any], sources: Mapping[str, Source]) -> Regions:
    first = next(iter(sources.values()))
    place = first if isinstance(first, File) else "a picture"
    if not reads_pictures(info):
        raise InputError(
            f"The run learned from {info['source']} features, which cvljax cannot make from "
            f"{place}. Give --image a .npy file of features, or the id of an image in the data."
        )
    regions, source = to_regions(task, sources, keep=False)
    require_same_regions(info, source, regions.width, task.weights or place)
    return regions


def _records(regions: Regions, keys: Mapping[str, str]) -> Iterator[Record]:
    for key, own in keys.items():
        rows = regions.rows(regions.index[own])
        yield Record(key, regions.features[rows], regions.boxes[rows], b"")


def _features(task: "VQA", info: dict[str, Any], key: str) -> Record:
    if task.tune_image_layers:
        raise InputError(f"The run tuned its image encoder, so it needs a picture, not {key}.")
    features, boxes = vqa.read_feature_file(Path(key).expanduser(), len(info["mean"]))
    unknown = np.full((len(features), 4), np.nan, np.float32)
    return Record(key, features, unknown if boxes is None else boxes, b"")


def _by_id(task: "VQA", trained: Trained, asked: Mapping[str, str]) -> Iterator[Record]:
    """`asked` has a question for each id."""
    like_files = [name for name in asked if without_suffix(name) != name]
    try:
        questions, regions = stored(
            task, trained, [vqa.answered(x, n, ()) for n, x in asked.items()]
        )
    except InputError as error:
        cause = f"{like_files[0]} does not exist. {error}" if like_files else str(error)
        raise InputError(cause) from None
    if like_files:
        say(f"There is no file {like_files[0]} here, so this is the data's image of that name.")
    return _records(regions, {name: q.image for name, q in zip(asked, questions, strict=True)})


def given(
    task: "VQA", trained: Trained, texts: Sequence[str], items: Sequence[Any]
) -> tuple[list[Question], Regions]:
    """The questions with their images' keys, and those images' regions."""
    questions, sources = [], dict[str, Source]()
    for text, item in zip(texts, items, strict=True):
        item = str(item) if isinstance(item, int | np.integer) else item
        source, key = as_source(item) if reads_images(task) else None, _name(item)
        if reads_images(task) and source is None and not key:
            raise InputError(
                "Give an image file, a .npy file of features or an image's id, with --image."
                + f" In Python a PIL image will do, but not {repr(item)[:60]}." * (item is not None)
            )
        questions.append(vqa.answered(text, key or (source.stamp if source else ""), ()))
        sources |= {questions[-1].image: source} if source else {}
    if not reads_images(task):
        return questions, one_blank_region({"": questions})
    named = {q.image: q.text for q in questions if q.image not in sources}
    arrays = [key for key in named if key.lower().endswith((".npy", ".npz"))]
    records = [_features(task, trained.info, key) for key in arrays]
    if sources:
        records += _records(encoded(task, trained.info, sources), {key: key for key in sources})
    if ids := {key: text for key, text in named.items() if key not in arrays}:
        records += _by_id(task, trained, ids)
    return questions, in_memory(records)


def beside(table: Path, names: Iterable[str]) -> dict[str, Source] | None:
    """The files of these names, if the table's folder has them all, or one folder in it does."""
    paths = {name: Path(name.replace("\\", "/")).expanduser() for name in names}

    def has_all(folder: Path) -> bool:
        return all(os.path.isfile(folder / path) for path in paths.values())  # noqa: PTH113

    inner = (folder for folder in sorted(table.parent.iterdir()) if has_all(folder))
    found = [table.parent] if has_all(table.parent) else list(inner)
    if len(found) > 1:
        raise InputError(f"Both {found[0]} and {found[1]} have the images. Choose with --images.")
    return {name: File(found[0] / path) for name, path in paths.items()} if found else None


def stored(
    task: "VQA", trained: Trained, questions: list[Question]
) -> tuple[list[Question], Regions]:
    """The questions with their images' keys, and the regions from the run's data or --images."""
    if not reads_images(task):
        return questions, one_blank_region({"": questions})
    if (root := task.images or trained.data) is None:
        regions = read(task, None, trained.info)[1]
        found = ImageIndex(regions.index).match(q.image for q in questions).by_name()
        if missing := [q.image for q in questions if q.image not in found]:
            last = len(regions.index) - 1
            raise InputError(f"The generated images are 0 to {last}, which {missing[0]} is not.")
        return questions, dataclasses.replace(regions, index=found)
    if not root.exists():
        raise InputError(f"{root} does not exist. Say where the images are now, with --images.")
    with open_data(root) as reading:
        questions, images = vqa.look_up(reading, questions, features=wants_features(trained.info))
        regions, source = to_regions(task, images)
    for note in reading.notes:
        say(note)
    require_same_regions(trained.info, source, regions.width, root)
    return questions, regions


def stored_pictures(
    task: "VQA", trained: Trained, keys: Iterable[str], among: Sequence[str] = ()
) -> dict[str, Image.Image]:
    """Those of the data's images that are there as pictures. They only illustrate a page."""
    if (root := task.images or trained.data) is None or not root.exists():
        return {}
    with open_data(root) as reading:
        try:
            found = vqa.look_up_pictures(reading, [*keys, *among])
            return {k: open_image(found[k], found[k].read()) for k in set(keys) & set(found)}
        except InputError as error:
            # A run on features has never read them, so they may be damaged or ambiguous.
            say(f"The page has no pictures. {error}")
            return {}


def picture_of(task: "VQA", trained: Trained, item: Any) -> Image.Image | None:
    if (source := as_source(item)) is None:
        return stored_pictures(task, trained, [str(item)]).get(str(item))
    is_other = isinstance(source, File) and not is_image(source)
    return None if is_other else open_image(source, source.read())
