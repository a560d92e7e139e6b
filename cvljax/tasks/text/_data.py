"""Loading for all the tasks on sentences, and that of sentiment and parse."""

import collections
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax.data._padded import Padded
from cvljax.data._sources import read_corpus, read_edits
from cvljax.data.text import TOKENIZERS
from cvljax.data.text._corpus import Corpus
from cvljax.data.text._files import SENTIMENT, TREEBANK, Format
from cvljax.data.text._glove import Vectors, find_vectors, stack_vectors
from cvljax.data.text._lexicon import count_words, list_words
from cvljax.data.text._sentence import MAX_WORDS, head_numbers, require_short
from cvljax.data.text._sst import add_phrases, keep_two_classes
from cvljax.tasks.text._arrays import encode, parse_columns, sentiment_columns, to_data
from cvljax.tasks.text._text import Info, TextSettings
from cvljax.train import Data

if TYPE_CHECKING:
    from cvljax.tasks.text._sentiment import Sentiment

LONGEST_TEXT = 4096


def read(task: TextSettings, path: Path | None, info: Info | None, kind: Format) -> Corpus:
    if path is None:
        raise InputError(f"{task.name} needs --data, a folder with {kind.wanted}.")
    return read_corpus(path, kind, info["trained_on"] if info else None)


def make_splits(
    task: TextSettings, corpus: Corpus, *, most: int = MAX_WORDS, by_label: bool = False
) -> None:
    corpus.keep(lambda x: x.length <= most, f"has more than {most:,} words", "train")
    corpus.complete(task.held_out, by_label=by_label)
    reason = f"has more words than --max-words, {task.max_words}"
    corpus.keep(lambda example: example.length <= task.max_words, reason, "train")
    for examples in corpus.splits.values():
        require_short(examples, most)


def vectors_for(task: TextSettings, corpus: Corpus, more: Sequence[str] = ()) -> Vectors:
    if task.glove is None:
        return {}
    met = count_words(example for split in corpus.splits.values() for example in split)
    return find_vectors(Path(task.glove), {*met, *more}, TOKENIZERS["legacy"], task.extra_words)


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
    labels = sorted(counts)
    if len(labels) < 2:
        raise InputError(f"Every training example has the label {labels[0]!r}; two are needed.")
    listed = ", ".join(f"{label} ({count:,})" for label, count in counts.most_common(10))
    corpus.notes.append(f"Training has {len(labels):,} labels: {listed}.")
    return labels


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
    corpus, initial = read(task, path, info, SENTIMENT), dict[str, Any]()
    edits = [] if task.edits is None else read_edits(Path(task.edits).expanduser())
    has_trees = all(split[0].phrases for split in corpus.splits.values())
    if edits and has_trees and task.classes == 5:
        raise InputError("The labels of --edits cannot be compared with SST's five.")
    if task.classes == 2:
        keep_two_classes(corpus)
    make_splits(task, corpus, most=LONGEST_TEXT)
    if info is None:
        info, initial = describe(task, corpus, vectors_for(task, corpus))
    if task.model == "lstm" and task.phrases:
        add_phrases(corpus)
    if task.model == "tree-lstm" and (edits or not has_trees):
        which = "The edits" if has_trees else "These texts"
        corpus.notes.append(f"{which} have no trees, so each sentence gets a balanced one.")
    info = {"labels": info.get("labels") or list_labels(corpus), **info}
    data = to_data(task, corpus, info, initial, sentiment_columns)
    if not edits:
        return data
    require_short(edits, LONGEST_TEXT)
    pairs = _Pairs(encode(task, edits, info, sentiment_columns))
    fingerprint = f"{data.fingerprint} {pairs.texts.digest()}"
    splits = {**data.splits, "edits": pairs}
    return dataclasses.replace(data, splits=splits, fingerprint=fingerprint)


def load_parse(task: TextSettings, path: Path | None, info: Info | None) -> Data:
    corpus = read(task, path, info, TREEBANK)
    for examples in corpus.splits.values():
        for sentence in (example.sentences[0] for example in examples):
            if (roots := head_numbers(sentence.heads or ()).count(0)) != 1:
                raise InputError(f"{sentence.place}: {roots} words have head 0, not one.")
    make_splits(task, corpus)
    if info is not None:
        return to_data(task, corpus, info, {}, parse_columns)
    info, initial = describe(task, corpus, vectors_for(task, corpus))
    met = {r for example in corpus.splits["train"] for r in example.sentences[0].relations or ()}
    return to_data(task, corpus, {**info, "labels": sorted(met)}, initial, parse_columns)
