"""From a folder of text files to the splits train, val and test."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cvljax._io.errors import InputError
from cvljax.data._files import File, only, split_of
from cvljax.data._table import Columns, names_columns, read_records
from cvljax.data.text import _wordnet
from cvljax.data.text._conllu import is_conllu, read_blocks
from cvljax.data.text._corpus import Corpus
from cvljax.data.text._sentence import Example, tokenize
from cvljax.data.text._sst import is_sst, read_sst

_TABLES = (".csv", ".tsv", ".txt")
NEW: Mapping[str, str] = {}
"""As `trained_on`, it matches no file."""


class Format(NamedTuple):
    """The files that one task reads."""

    wanted: str
    """What they are, for messages."""
    columns: Columns
    """A table's sentences, and then its label."""
    recognises: Callable[[File], bool] = lambda file: False
    """Whether a file is in the task's own format, which `reads` reads."""
    reads: Callable[[File], list[Example]] = lambda file: []

    def is_table(self, file: File) -> bool:
        if not self.columns or file.name.startswith(("readme", "licen")):
            return False
        return file.name.endswith((*_TABLES, ".jsonl")) and names_columns(file, self.columns)

    def label(self, text: str, place: str) -> str:
        if "label" not in self.columns:
            return text.lower()
        if re.fullmatch(r"nan|#n/a|#\S+[!?]", text.lower()):
            raise InputError(f"{place}: the label is {text}, which marks a missing value.")
        # Spreadsheets and data frames write 1 as 1.0.
        return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text.lower())

    def read(self, file: File) -> list[Example]:
        if self.recognises(file):
            examples = self.reads(file)
        else:
            examples = [
                Example(tuple(tokenize(text, place) for text in texts), self.label(label, place))
                for place, (*texts, label) in read_records(file, self.columns)
            ]
        if not examples:
            raise InputError(f"{file} has no sentences.")
        return examples


SENTIMENT = Format(
    "SST's train.txt, dev.txt and test.txt, or CSV, TSV or JSONL with text and label",
    {"text": ("sentence", "review", "phrase"), "label": ("sentiment", "class", "target")},
    is_sst,
    read_sst,
)
PAIRS = Format(
    "SNLI's or SICK's files, or CSV, TSV or JSONL with premise, hypothesis and label",
    {
        "premise": ("sentence1", "sentence_a"),
        "hypothesis": ("sentence2", "sentence_b"),
        "label": ("gold_label", "entailment_judgment", "entailment_label"),
    },
)
DEFINITIONS = Format(
    "WordNet's data.noun and its like, or CSV, TSV or JSONL with word and description",
    {"description": ("definition", "gloss", "text"), "word": ("headword", "label")},
    lambda file: file.name in _wordnet.NAMES,
    _wordnet.read_wordnet,
)
TREEBANK = Format(
    "a treebank's .conllu files",
    {},
    is_conllu,
    lambda file: [Example((block.parsed,)) for block in read_blocks(file)],
)


def _preferred(files: Sequence[File], notes: list[str]) -> list[File]:
    """One version, where a download holds several."""
    if original := [f for f in files if f.path.parent.name.lower() == "original"]:
        if len(original) < len(files):
            notes.append(f"Only the files in {original[0].path.parent} are read.")
        files = original
    twins = {f.name.removesuffix(".jsonl") + ".txt" for f in files if f.name.endswith(".jsonl")}
    return [file for file in files if file.name not in twins]


def read_given(files: Sequence[File], root: Path, kind: Format) -> tuple[Corpus, list[File]]:
    """The splits that the files' names give, and those files. A name that gives none is train."""
    notes: list[str] = []
    ours = [file for file in files if kind.recognises(file) or kind.is_table(file)]
    if not ours:
        raise InputError(f"{root} has no usable file. Expected {kind.wanted}.")
    for file in files:
        if kind.columns and file.split and file.name.endswith(_TABLES) and file not in ours:
            notes.append(f"{file} is not read: it has no header of {', '.join(kind.columns)}.")
    ours = _preferred(ours, notes)
    splits: dict[str, list[Example]] = {}
    for name in ("train", "val", "test"):
        group = [file for file in ours if (file.split or "train") == name]
        # WordNet's files are parts of one whole. Of any others, there may be only one.
        parts = [[f for f in group if f.name == part] for part in _wordnet.NAMES]
        for part in filter(None, [*parts, [f for f in group if f.name not in _wordnet.NAMES]]):
            splits.setdefault(name, []).extend(kind.read(only(part, f"the {name} split")))
    return Corpus(splits, notes, {}), ours


def identify(
    corpus: Corpus, root: Path, trained_on: Mapping[str, str] | None, names: Sequence[str]
) -> Corpus:
    """Add the corpus's `identity`, from its content and its files' `names`.

    Given that of a run's corpus, a lone file whose name gives no split is for testing, unless it
    has the name or the content of the run's own.
    """
    splits = corpus.splits
    lines = (f"{example.text}\t{example.label}\n" for example in splits.get("train", ()))
    digest = hashlib.sha256("".join(lines).encode(errors="replace")).hexdigest()
    identity = {"name": " ".join(sorted(set(names))), "digest": digest}
    if trained_on is None and "train" not in splits:
        raise InputError(
            f"{root} has {' and '.join(splits) or 'unlabelled'} sentences, but no train file."
        )
    is_new = trained_on is not None and identity.items().isdisjoint(trained_on.items())
    if is_new and list(splits) == ["train"] and not any(map(split_of, names)):
        splits = {"test": splits["train"]}
    return Corpus(splits, corpus.notes, identity)
