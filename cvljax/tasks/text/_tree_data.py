"""Loading for the three TreeLSTM tasks, with the trees of the method `parsed`."""

import dataclasses
import itertools
from collections.abc import Container, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cvljax._io.errors import InputError
from cvljax._io.run_folder import RunFolder
from cvljax.data._files import find_files
from cvljax.data._hold_out import choose_share
from cvljax.data._sources import read_corpus
from cvljax.data.text._corpus import Corpus
from cvljax.data.text._files import DEFINITIONS, NEW, PAIRS, SENTIMENT
from cvljax.data.text._glove import stack_vectors
from cvljax.data.text._parses import holds_parses, match_parses, read_parses
from cvljax.data.text._sentence import Example, Sentence
from cvljax.data.text._sst import add_phrases, keep_two_classes
from cvljax.tasks.text._arrays import label_columns, to_data
from cvljax.tasks.text._data import describe, list_labels, make_splits, read, vectors_for
from cvljax.tasks.text._parse import Parse, best_parses
from cvljax.tasks.text._text import Info
from cvljax.train import Data, Trained, load_model
from cvljax.train._config import stored_task

if TYPE_CHECKING:
    from cvljax.tasks.text._tree import TreeSettings
    from cvljax.tasks.text._tree_dictionary import TreeDictionary
    from cvljax.tasks.text._tree_sentiment import TreeSentiment

SOURCES = "CoNLL-U files, SICK's .toks and .parents files, or a run of the task parse"


def _heads(source: Path, sentences: list[Sentence]) -> list[tuple[int, ...]]:
    if (run := RunFolder(source)).has("config"):
        parser, trained = (
            stored_task(Parse, run),
            Trained(load_model(Parse, source), run.info(), None),
        )
        return [
            heads for heads, _ in best_parses(parser, trained, [Example((s,)) for s in sentences])
        ]
    with find_files(source) as files:
        parses = read_parses(files)
    if not parses:
        raise InputError(f"{source} has no parses. Give --parses: {SOURCES}.")
    return match_parses(sentences, parses, source)


def _has_parses(path: Path | None) -> bool:
    if path is None:
        return False
    with find_files(path) as files:
        return any(map(holds_parses, files))


def with_parses(examples: Sequence[Example], source: Path) -> list[Example]:
    distinct: dict[tuple[str, ...], Sentence] = {}
    for example in examples:
        for sentence in example.sentences:
            distinct.setdefault(sentence.words, sentence)
    heads = dict(zip(distinct, _heads(source.expanduser(), list(distinct.values())), strict=True))
    return [
        example._replace(
            sentences=tuple(s._replace(heads=heads[s.words]) for s in example.sentences)
        )
        for example in examples
    ]


def check_parses(task: "TreeSettings", path: Path | None) -> None:
    if task.method == "parsed" and task.parses is None and not _has_parses(path):
        raise InputError(f"The method parsed needs --parses: {SOURCES}.")


def add_parses(task: "TreeSettings", corpus: Corpus, path: Path | None) -> None:
    if task.method == "parsed":
        pooled = [example for split in corpus.splits.values() for example in split]
        parsed = iter(with_parses(pooled, Path(task.parses or path or "")))
        corpus.splits = {
            n: list(itertools.islice(parsed, len(x))) for n, x in corpus.splits.items()
        }


def load_tree_sentiment(task: "TreeSentiment", path: Path | None, info: Info | None) -> Data:
    corpus, initial = read(task, path, info, SENTIMENT), dict[str, Any]()
    if task.classes == 2:
        keep_two_classes(corpus)
    make_splits(task, corpus)
    add_parses(task, corpus, path)
    if info is None:
        info, initial = describe(task, corpus, vectors_for(task, corpus))
    if task.phrases:
        add_phrases(corpus)
    return to_data(
        task,
        corpus,
        {"labels": info.get("labels") or list_labels(corpus), **info},
        initial,
        label_columns,
    )


def load_pairs(task: "TreeSettings", path: Path | None, info: Info | None) -> Data:
    corpus, initial = read(task, path, info, PAIRS), dict[str, Any]()
    corpus.keep(lambda pair: pair.label not in ("-", "-1"), "has no agreed label")
    make_splits(task, corpus)
    add_parses(task, corpus, path)
    if info is None:
        info, initial = describe(task, corpus, vectors_for(task, corpus))
        info["labels"] = list_labels(corpus)
    return to_data(task, corpus, info, initial, label_columns)


def load_definitions(task: "TreeDictionary", path: Path | None, info: Info | None) -> Data:
    corpus, initial = read(task, path, info, DEFINITIONS), dict[str, Any]()
    if task.descriptions is not None:
        own = read_corpus(Path(task.descriptions), DEFINITIONS, NEW).splits
        corpus.splits["descriptions"] = [x for split in own.values() for x in split]
    if info is not None:
        _arrange(task, corpus, set(info["labels"]))
    else:
        task.check(path)
        headwords = {example.label for split in corpus.splits.values() for example in split}
        vectors = vectors_for(task, corpus, list(headwords))
        _arrange(task, corpus, headwords & set(vectors))
        info, initial = describe(task, corpus, vectors)
        info["labels"] = sorted(headwords & set(vectors))
        initial["head.targets"] = stack_vectors(vectors, info["labels"])
    add_parses(task, corpus, path)
    data = to_data(task, corpus, info, initial, label_columns)
    return dataclasses.replace(data, assessed={n: len(x) for n, x in data.splits.items()})


def _arrange(task: "TreeDictionary", corpus: Corpus, headwords: Container[str]) -> None:
    corpus.keep(lambda x: x.label in headwords, "defines a word outside the shortlist")
    make_splits(task, corpus, by_label=True)
    if "train" not in corpus.splits:
        return
    # Synonyms share their definitions.
    held = {x.text for name, split in corpus.splits.items() if name != "train" for x in split}
    corpus.keep(lambda x: x.text not in held, "repeats a held-out definition", "train")
    texts = {example.text for example in corpus.splits["train"]}
    seen = choose_share(texts, task.held_out) or texts
    corpus.splits["seen"] = [x for x in corpus.splits["train"] if x.text in seen]
