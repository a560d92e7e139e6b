"""Images whose class is the folder that holds them."""

import bisect
import collections
import re
from collections.abc import Sequence

import numpy as np

from cvljax._io.errors import InputError
from cvljax.data._files import File
from cvljax.data._reading import Reading
from cvljax.data._split_names import mention
from cvljax.data.images._classed import SPLITS, Classed, one_spelling
from cvljax.data.images._decoding import is_image
from cvljax.data.images._identity import ARCHIVE

_UNDECODED = (".heic", ".heif", ".jxl", ".svg", ".eps", ".dcm", ".dng", ".cr2", ".nef", ".arw")
_ADVICE = "Put each class's images in their own folder, as in train/cat and test/cat."


def read_class_folders(reading: Reading, files: Sequence[File]) -> Classed | None:
    """`None` if there is no picture."""
    unread = (file for file in files if file.name.endswith(_UNDECODED))
    reading.skip(unread, "its format cannot be decoded. Convert it to PNG or JPEG")
    if not (pictures := list(filter(is_image, files))):
        return None
    groups = _labelled(reading, pictures)
    folders = one_spelling(reading.path_of(f)[-2].lower() for own in groups.values() for f in own)

    def class_of(file: File) -> str:
        """cats.zip beside cats is that class again."""
        name = reading.path_of(file)[-2].lower()
        return folders.get(ARCHIVE.sub("", name), folders[name])

    copies: dict[tuple[str, str, str], list[File]] = collections.defaultdict(list)
    for split, own in groups.items():
        for file in own:
            copies[split or "train", class_of(file), file.name].append(file)
    classes = sorted({label for _, label, _ in copies})
    if len(classes) > 1 and all(map(mention, classes)):
        raise InputError(
            f"{reading.root} has images in {' and '.join(classes)}, but in no class. {_ADVICE}"
        )
    columns, kept = [], list[File]()
    for (split, label, _), found in sorted(copies.items()):
        # A zip beside its unpacked form must not put one image on both sides of a held-out split.
        distinct = found if len(found) == 1 else [*{f.digest(): f for f in found}.values()]
        reading.skip([f for f in found if f not in distinct], "it is a copy of one that is read")
        reading.use(distinct, split)
        columns += [(SPLITS.index(split), bisect.bisect_left(classes, label))] * len(distinct)
        kept += distinct
    if None in groups:
        _require_one_set(reading, set(kept).intersection(groups[None]))
    _note_lost_classes(reading, kept, pictures)
    splits, labels = np.array(columns, np.int32).T
    return Classed(
        splits.astype(np.int8), labels, classes, kept.__getitem__, [f.stamp for f in kept]
    )


def _labelled(reading: Reading, pictures: list[File]) -> dict[str | None, list[File]]:
    """Those that are in a class's folder, by split."""
    groups = reading.by_split(pictures, ignore=2)
    divided = any(groups)
    for split, own in list(groups.items()):
        groups[split] = []
        for file in own:
            *folders, _ = reading.path_of(file)
            # Without split folders above it, train is a vehicle.
            bare = mention(folders[-1]) if folders and divided and split is None else None
            if bare == "train":
                raise InputError(f"{file} is in a split's folder, but in no class's. {_ADVICE}")
            if bare or not folders:
                reading.skip([file], "it is in no class's folder")
            else:
                groups[split].append(file)
    if not (groups := {split: own for split, own in groups.items() if own}):
        raise InputError(f"{pictures[0]} is in no folder. {_ADVICE}")
    if "train" in groups:
        reading.skip(groups.pop(None, ()), "its folders name no split, and others name train")
    return groups


def _require_one_set(reading: Reading, unnamed: set[File]) -> None:
    """One class in two places may be a training and a test set, unless they are numbered parts."""
    places: dict[str, dict[frozenset[str], str]] = collections.defaultdict(dict)
    for *above, label in sorted({tuple(reading.path_of(file)[:-1]) for file in unnamed}):
        # An archive and what it unpacks to are one place.
        place = frozenset(re.sub(r"\d+", "", ARCHIVE.sub("", name.lower())) for name in above)
        own = places[label.lower()]
        own.setdefault(place, "/".join([*above, label]))
        if len(own) > 1:
            raise InputError(
                f"In {reading.root}, {' and '.join(own.values())} could be different splits. Name "
                "their folders train, val or test. To train on all, put them in a folder train."
            )


def _note_lost_classes(reading: Reading, kept: list[File], pictures: list[File]) -> None:
    """A folder that stands beside the classes' may be a class whose images are lost."""
    homes = {file.path.parent.parent for file in kept if file.member is None}
    folders = {file.path.parent for file in (*pictures, *reading.natural)}
    filled = {above for folder in folders for above in (folder, *folder.parents)}
    lost = sorted(
        str(path)
        for home in homes
        for path in home.iterdir()
        if path.is_dir() and path not in filled and not path.name.startswith((".", "__MACOSX"))
    )
    if lost:
        listed = ", ".join(lost[:5]) + f" and {len(lost) - 5:,} more" * (len(lost) > 5)
        reading.notes.append(f"No class is made of {listed}: there is no picture to read there.")
