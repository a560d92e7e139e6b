"""Sentences, to and from TFDS. Their words are stored too, since a treebank's are not ours."""

from pathlib import Path
from typing import Any

import numpy as np

from cvljax._io.errors import InputError
from cvljax.data._files import File
from cvljax.data._table import Record
from cvljax.data._tfds.prepared import Content, Feature, Prepared, Row, library
from cvljax.data.text._corpus import Corpus
from cvljax.data.text._edits import EDIT_COLUMNS, edit_records, pair_up
from cvljax.data.text._files import Format, read_given
from cvljax.data.text._sentence import Example, Sentence, head_numbers, read_heads, tokenize


def _sentence_columns(kind: Format) -> list[str]:
    return list(kind.columns)[:-1] or ["text"]


def _words_of(column: str) -> str:
    return "tokens" if column == "text" else f"{column}_tokens"


def convert(kind: Format, files: list[File], root: Path) -> Content:
    (corpus, used), kinds = read_given(files, root, kind), library().features
    text, words, numbers = kinds.Text, kinds.Sequence(kinds.Text()), kinds.Sequence(np.int32)
    columns, label = _sentence_columns(kind), list(kind.columns)[-1:]
    features = {name: text() for name in (*columns, *label)} | {
        _words_of(c): words for c in columns
    }
    if not label:
        features |= {"head": numbers, "deprel": words}
    if any(split[0].phrases for split in corpus.splits.values()):
        features |= {"phrase_start": numbers, "phrase_stop": numbers, "phrase_label": words}

    def encode(example: Example) -> dict[str, Any]:
        values: dict[str, Any] = dict.fromkeys(label, example.label)
        for column, sentence in zip(columns, example.sentences, strict=True):
            values |= {column: " ".join(sentence.words), _words_of(column): list(sentence.words)}
        values |= {
            "head": head_numbers(sentence.heads or ()),
            "deprel": list(sentence.relations or ()),
        }
        for index, name in enumerate(("start", "stop", "label")):
            values[f"phrase_{name}"] = [phrase[index] for phrase in example.phrases]
        return {name: values[name] for name in features}

    splits = {name: map(encode, examples) for name, examples in corpus.splits.items()}
    return Content(features, splits, corpus.notes, [file.name for file in used])


def _words(row: Row, feature: Feature) -> Sentence:
    if not feature.rank:
        return tokenize(row.get(feature), str(row))
    if not (words := tuple(row.get(feature))) or not all(map(str.strip, words)):
        raise InputError(f"{row}: the sentence or one of its words is empty.")
    return Sentence(words, str(row))


def _parsed(row: Row, words: Feature, heads: Feature, relations: Feature) -> Example:
    columns = _words(row, words).words, row.get(heads), row.get(relations)
    if len(set(map(len, columns))) > 1:
        raise InputError(f"{row}: there must be one head and one deprel for each token.")
    # TFDS's own treebanks list multiword tokens and empty nodes, which have no head.
    kept = [
        (w, str(h), r.lower()) for w, h, r in zip(*columns, strict=True) if h not in ("None", "_")
    ]
    if not kept:
        raise InputError(f"{row}: no token has a head.")
    tokens, numbers, labels = zip(*kept, strict=True)
    return Example((Sentence(tokens, str(row), read_heads(numbers, str(row)), labels),))


def read(prepared: Prepared, kind: Format) -> Corpus:
    columns = [
        prepared.find((_words_of(name),), ("text",), 1)
        or prepared.need((name, *kind.columns.get(name, ())), ("text",))
        for name in _sentence_columns(kind)
    ]
    notes: list[str] = []
    if not kind.columns:
        parse = (
            prepared.need(("tokens",), ("text",), 1),
            prepared.need(("head", "heads"), ("integer", "text"), 1),
            prepared.need(("deprel",), ("text", "class"), 1),
        )
        splits = {
            name: [_parsed(row, *parse) for row in x] for name, x in prepared.splits().items()
        }
        return Corpus(splits, notes, {})
    name, others = list(kind.columns.items())[-1]
    label = prepared.need((name, *others), ("class", "integer", "text"))
    spans = [
        prepared.find((f"phrase_{n}",), ("integer", "text"), 1) for n in ("start", "stop", "label")
    ]

    def decode(row: Row) -> Example:
        phrases = tuple(zip(*(row.get(span) for span in spans if span), strict=False))
        sentences = tuple(_words(row, column) for column in columns)
        if not (value := str(row.get(label)).strip()):
            raise InputError(f"{row}: {name} is empty.")
        return Example(sentences, kind.label(value, str(row)), phrases if all(spans) else ())

    splits = {
        split: examples
        for split, shards in prepared.splits().items()
        if (examples := list(map(decode, prepared.labelled(shards, label, notes))))
    }
    return Corpus(splits, notes, {})


def convert_edits(files: list[File], root: Path) -> Content:
    records = edit_records(files, root)
    pair_up(records)
    examples = (dict(zip(EDIT_COLUMNS, fields, strict=True)) for _, fields in records)
    return Content({name: library().features.Text() for name in EDIT_COLUMNS}, {"test": examples})


def read_edit_records(prepared: Prepared) -> list[Record]:
    features = [
        prepared.need((name, *others), ("text", "class", "integer"))
        for name, others in EDIT_COLUMNS.items()
    ]
    shards = list(prepared.splits().values())[-1]
    return [(str(row), [str(row.get(feature)) for feature in features]) for row in shards]
