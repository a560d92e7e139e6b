"""Files whose class is the folder that holds them, as images and texts may be laid out."""

import collections
import re
from collections.abc import Collection, Sequence

from cvljax._io.errors import InputError
from cvljax.data._files import ARCHIVE, File
from cvljax.data._reading import NATURAL, TABLES, Reading
from cvljax.data._split_names import are_versions, is_plain, mention, words

_ONE_WORD_CELL = re.compile(rb'(?:^|[,;|\t"]) *([A-Za-z]+) *(?=[,;|\t"]|$)')


def in_classes(reading: Reading, files: Sequence[File], unit: str) -> dict[str | None, list[File]]:
    """Those that are in a class's folder, by split."""
    advice = f"Put each class's {unit} in their own folder, as in train/cat and test/cat."
    groups = reading.by_split(files, ignore=2)
    folders = {file: reading.path_of(file)[:-1] for own in groups.values() for file in own}
    classes = sorted({path[-1].lower() for path in folders.values() if path})
    if len(classes) > 1 and all(map(mention, classes)):
        raise InputError(
            f"{reading.root} has {unit} in {' and '.join(classes)}, but in no class. {advice}"
        )
    trained = {folders[file][-1].lower() for file in groups.get("train", ()) if folders[file]}
    divided = any(groups)

    def is_class(name: str, split: str | None) -> bool:
        if split is not None:
            # Kaggle's unlabelled files unpack into test/test.
            return split in ("train", NATURAL) or name.lower() in trained or mention(name) != split
        if divided:
            return not mention(name)
        # Without split folders, train is a vehicle and test_tube is glassware.
        return mention(name) == "train" or not is_plain(name)

    for split, own in list(groups.items()):
        groups[split] = []
        for file in own:
            if folders[file] and is_class(folders[file][-1], split):
                groups[split].append(file)
            elif folders[file] and mention(folders[file][-1]) == "train":
                raise InputError(f"{file} is in a split's folder, but in no class's. {advice}")
            else:
                reading.skip([file], "it is in no class's folder")
    if not (groups := {split: own for split, own in groups.items() if own}):
        raise InputError(f"{files[0]} is in no folder of a class. {advice}")
    if "train" in groups:
        reading.skip(groups.pop(None, ()), "its folders name no split, and others name train")
        _require_one_version(reading, {tuple(folders[file][:-1]) for file in groups["train"]})
    return groups


def _require_one_version(reading: Reading, homes: set[tuple[str, ...]]) -> None:
    """In fold1/train and fold2/train, each holds the other's test data."""
    ends = {home: max(i for i, name in enumerate(home) if mention(name)) for home in homes}
    if are_versions(places := sorted({"/".join(home[: end + 1]) for home, end in ends.items()})):
        raise InputError(
            f"In {reading.root}, {' and '.join(places[:2])} are versions of the train split. "
            "Give a folder with one of them."
        )


def _lists_splits(file: File) -> bool:
    """As CUB's train_test_split.txt does, or a metadata.csv with a split column."""
    said = words(file.name)
    if {"split", "splits"} & set(said) or {"train", "test"} <= set(map(mention, said)):
        return True
    if file.name.endswith((".mat", ".pkl", ".npy")):
        return mention(file.name) is not None
    if not file.name.endswith(TABLES) or file.name.endswith(".txt"):
        return False
    cells = {cell.decode() for line in file.lines() for cell in _ONE_WORD_CELL.findall(line)}
    return any(is_plain(cell) and mention(cell) != "train" for cell in cells)


def require_one_set(reading: Reading, unnamed: Collection[File]) -> None:
    """Refuse files whose folders name no split, if some of them may be held out all the same."""
    examples = {*unnamed, *reading.natural}
    others = (f for f in reading.files if unnamed and reading.is_open(f) and f not in examples)
    for file in filter(_lists_splits, others):
        raise InputError(
            f"{file} seems to say which files are held out, but only their folders can. Put them "
            "in folders such as train/cat and test/cat. To train on all, put all in train/."
        )
    # One class in two places may be a training and a test set, unless they are numbered parts.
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
