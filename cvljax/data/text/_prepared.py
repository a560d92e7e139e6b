"""Sentences, to and from TFDS. Their words are stored too, since a treebank's are not ours."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cvljax._io.errors import InputError
from cvljax.data._reading import Reading
from cvljax.data._table import TableRow
from cvljax.data._tfds.prepared import Content, Feature, Prepared, Row, library
from cvljax.data.text._corpus import Splits
from cvljax.data.text._edits import EDIT_COLUMNS, edit_rows, pair_up
from cvljax.data.text._files import read_files
from cvljax.data.text._formats import DEFINITIONS, PAIRS, SENTIMENT, TREEBANK, Format
from cvljax.data.text._sentence import Example, Sentence, head_numbers, read_heads, tokenize
from cvljax.data.text._tokenizer import UNICODE, Tokenizer


def _sentence_columns(kind: Format) -> list[str]:
    return list(kind.columns)[:-1] or ["text"]


def _words_of(column: str) -> str:
    return "tokens" if column == "text" else f"{column}_tokens"


def _convert(kind: Format, reading: Reading) -> Content:
    (given, names), kinds = read_files(reading, kind, UNICODE), library().features
    if not given:
        raise reading.nothing(kind.wanted)
    text, words, numbers = kinds.Text, kinds.Sequence(kinds.Text()), kinds.Sequence(np.int32)
    columns, label = _sentence_columns(kind), list(kind.columns)[-1:]
    features = {name: text() for name in (*columns, *label)} | {
        _words_of(c): words for c in columns
    }
    if not label:
        features |= {"head": numbers, "deprel": words}
    if any(split[0].phrases for split in given.values()):
        features |= {"phrase_start": numbers, "phrase_stop": numbers, "phrase_label": words}

    def encode(example: Example) -> dict[str, Any]:
        values: dict[str, Any] = dict.fromkeys(label, example.label)
        for column, sentence in zip(columns, example.sentences, strict=True):
            values |= {column: sentence.written, _words_of(column): list(sentence.words)}
        values |= {
            "head": head_numbers(sentence.heads or ()),
            "deprel": list(sentence.relations or ()),
        }
        for index, name in enumerate(("start", "stop", "label")):
            values[f"phrase_{name}"] = [phrase[index] for phrase in example.phrases]
        return {name: values[name] for name in features}

    splits = {name: map(encode, examples) for name, examples in given.items()}
    return Content(features, splits, sources=names)


def _words(row: Row, feature: Feature, tokenizer: Tokenizer) -> Sentence:
    if not feature.rank:
        return tokenize(row.get(feature), str(row), tokenizer)
    if not (words := tuple(row.get(feature))) or not all(map(str.strip, words)):
        raise InputError(f"{row}: the sentence or one of its words is empty.")
    return Sentence(words, str(row), tokenizer=tokenizer)


def _parsed(
    row: Row, tokenizer: Tokenizer, words: Feature, heads: Feature, relations: Feature
) -> Example:
    columns = _words(row, words, tokenizer).words, row.get(heads), row.get(relations)
    if len(set(map(len, columns))) > 1:
        raise InputError(f"{row}: there must be one head and one deprel for each token.")
    # TFDS's own treebanks list multiword tokens and empty nodes, which have no head.
    kept = [(w, str(h), r) for w, h, r in zip(*columns, strict=True) if h not in ("None", "_")]
    if not kept:
        raise InputError(f"{row}: no token has a head.")
    tokens, numbers, labels = zip(*kept, strict=True)
    tree = read_heads(numbers, str(row))
    return Example((Sentence(tokens, str(row), tree, labels, tokenizer=tokenizer),))


def _read_treebank(prepared: Prepared, tokenizer: Tokenizer) -> Splits:
    parse = (
        prepared.need(("tokens",), ("text",), 1),
        prepared.need(("head", "heads"), ("integer", "text"), 1),
        prepared.need(("deprel",), ("text", "class"), 1),
    )
    splits = prepared.splits().items()
    return {name: [_parsed(row, tokenizer, *parse) for row in shards] for name, shards in splits}


def read(prepared: Prepared, kind: Format, tokenizer: Tokenizer, notes: list[str]) -> Splits:
    if not kind.columns:
        return _read_treebank(prepared, tokenizer)
    spans = [
        prepared.find((f"phrase_{n}",), ("integer", "text"), 1) for n in ("start", "stop", "label")
    ]
    # Our stored words may be the legacy tokenizer's, which only its runs can use.
    split_anew = prepared.format and tokenizer is UNICODE and not all(spans)
    columns = [
        (None if split_anew else prepared.find((_words_of(name),), ("text",), 1))
        or prepared.need((name, *kind.columns[name]), ("text",))
        for name in _sentence_columns(kind)
    ]
    name, others = list(kind.columns.items())[-1]
    label = prepared.need((name, *others), ("class", "integer", "text"))

    def decode(row: Row) -> Example:
        phrases = tuple(zip(*(row.get(span) for span in spans if span), strict=False))
        sentences = tuple(_words(row, column, tokenizer) for column in columns)
        if not (value := str(row.get(label)).strip()):
            raise InputError(f"{row}: {name} is empty.")
        return Example(sentences, kind.label(value, str(row)), phrases if all(spans) else ())

    return {
        split: examples
        for split, shards in prepared.splits().items()
        if (examples := list(map(decode, prepared.labelled(shards, label, notes))))
    }


def _convert_edits(reading: Reading) -> Content:
    pair_up(rows := edit_rows(reading), UNICODE)
    examples = (dict(zip(EDIT_COLUMNS, row.fields, strict=True)) for row in rows)
    return Content({name: library().features.Text() for name in EDIT_COLUMNS}, {"test": examples})


def read_edit_rows(prepared: Prepared) -> list[TableRow]:
    features = [
        prepared.need((name, *others), ("text", "class", "integer"))
        for name, others in EDIT_COLUMNS.items()
    ]
    shards = list(prepared.splits().values())[-1]
    return [TableRow(str(row), [str(row.get(each)) for each in features], {}) for row in shards]


CONVERTERS: Mapping[str, Callable[[Reading], Content]] = {
    "texts": functools.partial(_convert, SENTIMENT),
    "edits": _convert_edits,
    "pairs": functools.partial(_convert, PAIRS),
    "definitions": functools.partial(_convert, DEFINITIONS),
    "treebank": functools.partial(_convert, TREEBANK),
}
