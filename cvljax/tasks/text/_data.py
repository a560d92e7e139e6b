"""Loading for all the tasks on sentences, and that of sentiment and parse."""

import collections
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax.data import Padded, Selection
from cvljax.data.text import (
    MAX_WORDS,
    SENTIMENT,
    TOKENIZERS,
    TREEBANK,
    Corpus,
    Example,
    Format,
    Vectors,
    add_phrases,
    count_words,
    find_vectors,
    head_numbers,
    keep_two_classes,
    list_words,
    read_corpus,
    read_edits,
    require_short,
    stack_vectors,
    vocabulary_notes,
)
from cvljax.tasks._data_settings import selection
from cvljax.tasks.text._arrays import encode, parse_columns, sentiment_columns, to_data
from cvljax.tasks.text._text import Info, TextSettings
from cvljax.train import Data

if TYPE_CHECKING:
    from cvljax.tasks.text._sentiment import Sentiment

LONGEST_TEXT = 4096


def read(task: TextSettings, path: Path | None, info: Info | None, kind: Format) -> Corpus:
    if path is None:
        raise InputError(f"{task.name} needs --data, a folder with {kind.wanted}.")
    trained_on = info["trained_on"] if info else None
    corpus = read_corpus(path, kind, trained_on, TOKENIZERS[task.tokenizer], selection(task))
    if task.glove is not None:
        corpus.use(task.glove, (".txt", ".vec"))
    return corpus


def make_splits(
    task: TextSettings, corpus: Corpus, *, most: int = MAX_WORDS, by_label: bool = False
) -> None:
    corpus.keep(lambda x: x.length <= most, f"has more than {most:,} words", "train")
    corpus.complete(task.held_out, by_label=by_label)
    reason = f"has more words than --max-words, {task.max_words}"
    corpus.keep(lambda example: example.length <= task.max_words, reason, "train")
    for examples in corpus.splits.values():
        require_short(examples, most)


def given_examples(corpus: Corpus) -> list[Example]:
    """Those that may shape the model. With or without --natural, it is the same."""
    return [x for name, split in corpus.splits.items() if name != "natural" for x in split]


def vectors_for(task: TextSettings, corpus: Corpus, more: Sequence[str] = ()) -> Vectors:
    if task.glove is None:
        return {}
    met = {*count_words(given_examples(corpus)), *more}
    return find_vectors(task.glove, met, TOKENIZERS[task.tokenizer], task.extra_words)


def describe(task: TextSettings, corpus: Corpus, vectors: Vectors) -> tuple[Info, dict[str, Any]]:
    """The vocabulary's part of `Data.info`, and of `Data.initial`."""
    counts = count_words(corpus.splits["train"])
    info = list_words(counts, task.min_word_count, list(vectors))
    info |= {"trained_on": corpus.identity, "embedding": task.embedding}
    if not vectors:
        return info, {}
    table = stack_vectors(vectors, info["words"])
    share = sum(n for word, n in counts.items() if word in vectors) / counts.total()
    corpus.notes.append(f"{share:.1%} of the training text has a vector in {task.glove}.")
    return {**info, "embedding": table.shape[1]}, {"encoder.words.fixed": table}


def list_labels(corpus: Corpus) -> list[str]:
    counts = collections.Counter(example.label for example in corpus.splits["train"])
    labels = corpus.spell(counts)
    if len(labels) < 2:
        raise InputError(f"Every training example has the label {labels[0]!r}; two are needed.")
    _note_classes(corpus, counts, "labels")
    return labels


def _note_classes(corpus: Corpus, counts: collections.Counter[str], what: str) -> None:
    listed = ", ".join(f"{corpus.spell([x])[0]} ({n:,})" for x, n in counts.most_common(10))
    more = " and others" * (len(counts) > 10)
    corpus.notes.append(f"Training has {len(counts):,} {what}: {listed}{more}.")


def note_unknown_words(corpus: Corpus, info: Info) -> None:
    words = {name: count_words(split).elements() for name, split in corpus.splits.items()}
    corpus.notes.extend(vocabulary_notes(words, info["words"]))


@dataclasses.dataclass(frozen=True)
class _Pairs:
    """A `Split` of each original beside its edit, from one where they take turns."""

    texts: Padded

    @property
    def buckets(self) -> NDArray[np.int64]:
        return np.maximum(self.texts.buckets[::2], self.texts.buckets[1::2])

    def __len__(self) -> int:
        return len(self.texts) // 2

    def __getitem__(self, rows: NDArray[np.int64]) -> dict[str, Any]:
        batch = self.texts[(2 * rows[:, None] + np.arange(2)).ravel()]
        return {name: x.reshape(len(rows), 2, *x.shape[2:]) for name, x in batch.items()}


def load_sentiment(task: "Sentiment", path: Path | None, info: Info | None) -> Data:
    corpus, initial, edits = read(task, path, info, SENTIMENT), dict[str, Any](), list[Example]()
    if task.edits is not None:
        own = Selection(columns=task.columns)
        edits = read_edits(task.edits, corpus.notes, TOKENIZERS[task.tokenizer], own)
        corpus.use(task.edits)
        require_short(edits, LONGEST_TEXT)
    if edits and task.classes == 5 and next(iter(corpus.splits.values()))[0].phrases:
        raise InputError("The labels of --edits cannot be compared with SST's five.")
    if task.classes == 2:
        keep_two_classes(corpus)
    make_splits(task, corpus, most=LONGEST_TEXT)
    corpus.thin(task.fraction)
    if info is None:
        info, initial = describe(task, corpus, vectors_for(task, corpus))
    note_unknown_words(corpus, info)
    if task.model == "lstm" and task.phrases:
        add_phrases(corpus)
    bare = [name for name, x in {**corpus.splits, "edits": edits}.items() if x and not x[0].phrases]
    if task.model == "tree-lstm" and bare:
        corpus.notes.append(
            f"The texts of {', '.join(bare)} have no trees, so each sentence gets a balanced one."
        )
    info = {"labels": info.get("labels") or list_labels(corpus), **info}
    data = to_data(task, corpus, info, initial, sentiment_columns)
    if not edits:
        return data
    pairs = _Pairs(encode(task, edits, info, sentiment_columns))
    fingerprint = f"{data.fingerprint} {pairs.texts.digest()}"
    splits = {**data.splits, "edits": pairs}
    return dataclasses.replace(data, splits=splits, fingerprint=fingerprint)


def load_parse(task: TextSettings, path: Path | None, info: Info | None) -> Data:
    corpus, initial = read(task, path, info, TREEBANK), dict[str, Any]()
    for examples in corpus.splits.values():
        for sentence in (example.sentences[0] for example in examples):
            if (roots := head_numbers(sentence.heads or ()).count(0)) != 1:
                raise InputError(f"{sentence.place}: {roots} words have head 0, not one.")
    make_splits(task, corpus)
    if info is None:
        info, initial = describe(task, corpus, vectors_for(task, corpus))
        info |= _list_relations(corpus)
    note_unknown_words(corpus, info)
    return to_data(task, corpus, info, initial, parse_columns)


def _list_relations(corpus: Corpus) -> Info:
    root, inner = collections.Counter[str](), collections.Counter[str]()
    for sentence in (example.sentences[0] for example in corpus.splits["train"]):
        arcs = zip(head_numbers(sentence.heads or ()), sentence.relations or (), strict=True)
        for head, relation in arcs:
            (inner if head else root)[relation] += 1
    _note_classes(corpus, root + inner, "relations")
    kinds = {"labels": root + inner, "root_labels": root, "inner_labels": inner}
    return {name: corpus.spell(relations) for name, relations in kinds.items()}
