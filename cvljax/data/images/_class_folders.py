"""Images whose class is the folder that holds them."""

import bisect
import collections
from collections.abc import Sequence

import numpy as np

from cvljax.data._classes import in_classes, require_one_set
from cvljax.data._files import ARCHIVE, File
from cvljax.data._reading import Reading
from cvljax.data.images._classed import SPLITS, Classed, one_spelling
from cvljax.data.images._decoding import is_image

_UNDECODED = (".heic", ".heif", ".jxl", ".svg", ".eps", ".dcm", ".dng", ".cr2", ".nef", ".arw")


def read_class_folders(reading: Reading, files: Sequence[File]) -> Classed | None:
    """`None` if there is no picture."""
    unread = (file for file in files if file.name.endswith(_UNDECODED))
    reading.skip(unread, "its format cannot be decoded. Convert it to PNG or JPEG")
    if not (pictures := list(filter(is_image, files))):
        return None
    groups = in_classes(reading, pictures, "images")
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
    columns, kept = [], list[File]()
    for (split, label, _), found in sorted(copies.items()):
        # A zip beside its unpacked form must not put one image on both sides of a held-out split.
        distinct = found if len(found) == 1 else [*{f.digest(): f for f in found}.values()]
        reading.skip([f for f in found if f not in distinct], "it is a copy of one that is read")
        reading.use(distinct, split)
        columns += [(SPLITS.index(split), bisect.bisect_left(classes, label))] * len(distinct)
        kept += distinct
    require_one_set(reading, set(kept).intersection(groups.get(None, ())))
    _note_lost_classes(reading, kept, pictures)
    splits, labels = np.array(columns, np.int32).T
    return Classed(
        splits.astype(np.int8), labels, classes, kept.__getitem__, [f.stamp for f in kept]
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
