"""A text task's examples, from a TFDS folder or else from their own files."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from cvljax.data._files import File
from cvljax.data._reading import NATURAL, TABLES, Reading, Selection, open_data
from cvljax.data._seen import Seen
from cvljax.data._split_names import split_of
from cvljax.data._table import find_header, lacking, read_rows, renamed
from cvljax.data._tfds.prepared import open_prepared
from cvljax.data.text import _prepared
from cvljax.data.text._conllu import Block, is_conllu, read_blocks
from cvljax.data.text._corpus import Corpus, Splits, fold_labels
from cvljax.data.text._edits import edit_rows, pair_up
from cvljax.data.text._files import read_files
from cvljax.data.text._formats import PAIRS, SENTIMENT, Format
from cvljax.data.text._sentence import Example, tokenize
from cvljax.data.text._sst import is_sst, read_sst
from cvljax.data.text._tokenizer import UNICODE, Tokenizer

_EVERYTHING = Selection()


def read_corpus(
    root: Path,
    kind: Format,
    trained_on: Mapping[str, str] | None = None,
    tokenizer: Tokenizer = UNICODE,
    selection: Selection = _EVERYTHING,
) -> Corpus:
    """The splits that the data gives.

    Given the `identity` of a run's corpus as `trained_on`, a lone training file is for testing,
    unless it is the run's own.
    """
    with open_data(root, selection) as reading:
        prepared = open_prepared(reading)
        splits = _prepared.read(prepared, kind, tokenizer, reading.notes) if prepared else {}
        given, names = read_files(reading, kind, tokenizer)
    splits, written = fold_labels(_labelled(reading, splits | given))
    if not prepared and not splits.keys() - {NATURAL}:
        raise reading.nothing(kind.wanted)
    if trained_on is None and "train" not in splits:
        reading.check()
        raise reading.no_training(splits, "sentences")
    names = prepared.sources if prepared else names
    lines = [f"{example.text}\t{example.label}\n" for example in splits.get("train", ())]
    digest = hashlib.sha256("".join(lines).encode(errors="replace")).hexdigest()
    identity = {"name": " ".join(sorted(set(names))), "digest": digest}
    is_new = trained_on is not None and identity.items().isdisjoint(trained_on.items())
    named = any(map(split_of, names)) if prepared else reading.named
    if trained_on is None:
        identity["examples"] = Seen.of(lines).stored
    elif "examples" in trained_on:
        # With that record, the names need not be trusted.
        seen = Seen(trained_on["examples"])
        is_new, named = not seen.is_within(lines), False
        if is_new and (count := seen.among(lines)):
            reading.notes.append(f"Warning: {count:,} examples are in the run's training file too.")
    if is_new and not named and splits.keys() - {NATURAL} == {"train"}:
        splits = {"test": splits.pop("train"), **splits}
    return Corpus(splits, reading, identity, written)


def _labelled(reading: Reading, splits: Splits) -> Splits:
    """Hugging Face's copies of GLUE give every hidden test label as -1."""
    trained = {example.label for example in splits.get("train", ())}
    if trained and "-1" not in trained and {x.label for x in splits.get("test", ())} == {"-1"}:
        count = len(splits.pop("test"))
        reading.notes.append(f"The {count:,} given test examples are left out: every label is -1.")
    return splits


def read_edits(
    root: Path, notes: list[str], tokenizer: Tokenizer = UNICODE, selection: Selection = _EVERYTHING
) -> list[Example]:
    """Each original followed by its edit. `notes` is told what was read."""
    with open_data(root, selection) as reading:
        prepared = open_prepared(reading)
        rows = _prepared.read_edit_rows(prepared) if prepared else edit_rows(reading)
    notes += [f"edits: {len(rows) // 2:,} pairs from {root}.", *reading.unused()]
    return fold_labels({"edits": pair_up(rows, tokenizer)})[0]["edits"]


def read_texts(
    path: Path, tokenizer: Tokenizer, selection: Selection = _EVERYTHING
) -> list[Example] | list[Block]:
    """The unlabelled sentences of one file, with any trees that it gives."""
    file, reading = File(path), Reading(path, selection=selection)
    if is_conllu(file):
        return list(read_blocks(file, tokenizer))
    if is_sst(file):
        return [
            Example(each.sentences, "", tuple((a, b, "") for a, b, _ in each.phrases))
            for each in read_sst(file, tokenizer)
        ]
    own = renamed(reading)
    # Under any other suffix, only a whole header tells a table from lines of prose.
    if (file.name.endswith(TABLES) and not file.name.endswith(".txt")) or not lacking(
        find_header(file, SENTIMENT.columns, own), SENTIMENT.columns, own
    ):
        names = (*SENTIMENT.columns["text"], "description", "definition")
        columns = {"description": ("text", *names)} if "description" in own else {"text": names}
        texts = [(row.place, row.fields[0]) for row in read_rows(file, columns, reading=reading)]
    else:
        texts = list(file.placed_lines())
    return [Example((tokenize(text, place, tokenizer),)) for place, text in texts]


def read_pairs(
    path: Path, tokenizer: Tokenizer, selection: Selection = _EVERYTHING
) -> list[Example]:
    """The unlabelled premises and hypotheses of one table."""
    columns = dict(list(PAIRS.columns.items())[:-1])
    rows = read_rows(File(path), columns, reading=Reading(path, selection=selection))
    return [Example(tuple(tokenize(x, row.place, tokenizer) for x in row.fields)) for row in rows]
