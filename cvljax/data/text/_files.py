"""From a folder of text files to the splits that it gives."""

import collections
from collections.abc import Sequence
from pathlib import PurePath

from cvljax._io.errors import InputError
from cvljax.data._classes import in_classes, require_one_set
from cvljax.data._files import File, only, rivals
from cvljax.data._reading import NATURAL, Reading
from cvljax.data._split_names import mention
from cvljax.data._table_splits import find_tables, read_tables
from cvljax.data.text import _wordnet
from cvljax.data.text._conllu import is_unreleased
from cvljax.data.text._corpus import Splits
from cvljax.data.text._formats import DEFINITIONS, SENTIMENT, Format
from cvljax.data.text._sentence import Example, tokenize
from cvljax.data.text._tokenizer import Tokenizer

_UNLABELLED = ("unsup", "unlabeled", "unlabelled")
# IMDb has 100,000 files, and a few of them show that they are no tables.
_SAMPLED = 20


def read_files(reading: Reading, kind: Format, tokenizer: Tokenizer) -> tuple[Splits, list[str]]:
    """The examples in the files that are not yet accounted for, and the names of those files."""
    files, splits = list(filter(reading.is_open, reading.files)), Splits()
    for natural in (False, True) if kind is SENTIMENT else ():
        if documents := _documents(
            reading, [f for f in files if (f in reading.natural) == natural]
        ):
            splits |= _read_documents(reading, documents, tokenizer)
    own = [file for file in files if reading.is_open(file) and kind.recognises(file)]
    rest = [file for file in files if reading.is_open(file) and file not in own]
    tables = find_tables(reading, kind.columns, rest) if kind.columns else []
    _skip_other_versions(reading, [*own, *tables])
    # A table may add definitions to WordNet's.
    joined = kind is DEFINITIONS
    if own and tables and not joined:
        # A file of either format may be the rival, or the stray, of one in the other.
        reading.parts_by_split(filter(reading.is_open, [*tables, *own]))
    own, tables = (list(filter(reading.is_open, each)) for each in (own, tables))
    for split, chosen in _choose(reading, own, kind).items():
        splits[split] = [each for file in chosen for each in _read_own(file, kind, tokenizer)]
    for split, rows in read_tables(reading, tables, kind.columns).items() if tables else ():
        if split in splits and not joined:
            raise rivals([*own, *tables], f"the {split} split")
        splits.setdefault(split, []).extend(kind.example(row, tokenizer) for row in rows)
    order = [split for split in ("train", "val", "test", NATURAL) if split in splits]
    names = [file.name for file in (*own, *tables) if file not in reading.natural]
    return {split: splits[split] for split in order}, names or [reading.root.resolve().name]


def _choose(reading: Reading, files: list[File], kind: Format) -> dict[str, list[File]]:
    if kind is not DEFINITIONS:
        return reading.choose(files)
    # WordNet's four files are parts of one whole.
    chosen = {}
    for split, own in reading.by_split(files).items():
        parts = ([file for file in own if file.name == name] for name in _wordnet.NAMES)
        chosen[split or "train"] = found = [only(x, f"WordNet's {x[0].name}") for x in parts if x]
        reading.skip(set(own) - set(found), "it is a copy")
        reading.use(found, split or "train")
    return chosen


def _read_own(file: File, kind: Format, tokenizer: Tokenizer) -> list[Example]:
    if not (examples := kind.reads(file, tokenizer)):
        raise InputError(f"{file} has no sentences.")
    return examples


def _skip_other_versions(reading: Reading, files: Sequence[File]) -> None:
    """Downloads and clones hold more than one version of their sentences."""
    files = [file for file in files if file not in reading.natural]
    if released := [file for file in files if not is_unreleased(reading.path_of(file))]:
        reading.skip(set(files) - set(released), "it is no part of the treebank's release")
    # As Kaushik, Hovy and Lipton (2020) lay out SNLI beside its edits.
    if original := [file for file in released if _folder(file) == "original"]:
        reading.skip(set(released) - set(original), "only the folder original is read")


def _folder(file: File) -> str:
    return PurePath(file.path, file.member or "").parent.name.lower()


def _documents(reading: Reading, files: list[File]) -> list[File]:
    """The texts, if they stand one to a file in a folder for each class, as IMDb's do."""
    folders = collections.defaultdict(list)
    for file in files:
        folder = reading.path_of(file)[:-1]
        if folder and file.name.endswith(".txt") and not file.name.startswith(("readme", "licen")):
            folders[tuple(folder)].append(file)
    outer = {folder[:depth] for folder in folders for depth in range(len(folder))}
    classes = [folder for folder in folders if folder not in outer]
    found = [file for folder in classes for file in folders[folder]]
    named_for_splits = sum(bool(mention(file.name)) for file in found)
    labels = {folder[-1].lower() for folder in classes if not mention(folder[-1])}
    if len(labels - set(_UNLABELLED)) < 2 or 2 * named_for_splits > len(found):
        return []
    unsampled = set(found[_SAMPLED:])
    others = [file for file in files if file not in unsampled]
    has_more = any(map(SENTIMENT.recognises, others))
    return [] if has_more or find_tables(reading, SENTIMENT.columns, others) else found


def _read_documents(reading: Reading, files: list[File], tokenizer: Tokenizer) -> Splits:
    labels = {file: reading.path_of(file)[-2] for file in files}
    reading.skip((f for f in files if labels[f].lower() in _UNLABELLED), "it has no label")
    groups, splits = in_classes(reading, list(filter(reading.is_open, files)), "texts"), Splits()
    require_one_set(reading, groups.get(None, ()))
    for split, own in groups.items():
        reading.use(own, split or "train")
        splits[split or "train"] = [
            Example((tokenize(file.text(), str(file), tokenizer),), labels[file]) for file in own
        ]
    return splits
