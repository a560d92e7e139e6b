"""Loading for the three TreeLSTM tasks, with the trees of the method `parsed`."""

import dataclasses
import itertools
from collections.abc import Container, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cvljax._io.errors import InputError
from cvljax._io.run_folder import RunFolder
from cvljax.data import Selection
from cvljax.data.text import (
    DEFINITIONS,
    PAIRS,
    PARSE_FILES,
    SENTIMENT,
    TOKENIZERS,
    Corpus,
    Example,
    Sentence,
    add_phrases,
    has_parses,
    keep_two_classes,
    read_corpus,
    read_trees,
    stack_vectors,
)
from cvljax.tasks.text._arrays import label_columns, label_index, to_data
from cvljax.tasks.text._data import (
    describe,
    given_examples,
    list_labels,
    make_splits,
    note_unknown_words,
    read,
    vectors_for,
)
from cvljax.tasks.text._parse import Parse, best_parses
from cvljax.tasks.text._text import Info, TextSettings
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
    if not has_parses(source):
        raise InputError(f"{source} has no parses. Give --parses: {SOURCES}.")
    return read_trees(source, sentences)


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
    if task.method == "parsed" and task.parses is None and not (path and has_parses(path)):
        raise InputError(f"The method parsed needs --parses: {SOURCES}.")


def add_parses(task: Any, corpus: Corpus, path: Path | None) -> None:
    if task.method == "parsed":
        pooled = [example for split in corpus.splits.values() for example in split]
        parsed = iter(with_parses(pooled, source := Path(task.parses or path or "")))
        corpus.use(source, PARSE_FILES)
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
    note_unknown_words(corpus, info)
    if task.phrases:
        add_phrases(corpus)
    return to_data(
        task,
        corpus,
        {"labels": info.get("labels") or list_labels(corpus), **info},
        initial,
        label_columns,
    )


def load_pairs(task: TextSettings, path: Path | None, info: Info | None) -> Data:
    corpus, initial = read(task, path, info, PAIRS), dict[str, Any]()
    corpus.keep(lambda pair: pair.label not in ("-", "-1"), "has no agreed label")
    make_splits(task, corpus)
    add_parses(task, corpus, path)
    if info is None:
        info, initial = describe(task, corpus, vectors_for(task, corpus))
        info["labels"] = list_labels(corpus)
    note_unknown_words(corpus, info)
    return to_data(task, corpus, info, initial, label_columns)


def load_definitions(task: "TreeDictionary", path: Path | None, info: Info | None) -> Data:
    corpus, initial = read(task, path, info, DEFINITIONS), dict[str, Any]()
    if task.descriptions is not None:
        tokenizer, columns = TOKENIZERS[task.tokenizer], Selection(columns=task.columns)
        own = read_corpus(task.descriptions, DEFINITIONS, {}, tokenizer, columns)
        corpus.add("descriptions", given_examples(own), task.descriptions)
        corpus.use(task.descriptions)
        corpus.notes.extend(own.reading.unused())
    if info is not None:
        _arrange(task, corpus, label_index(task, info))
    else:
        task.check(path)
        headwords = {example.label for example in given_examples(corpus)}
        vectors = vectors_for(task, corpus, list(headwords))
        _arrange(task, corpus, headwords & set(vectors))
        info, initial = describe(task, corpus, vectors)
        shortlist = sorted(headwords & set(vectors))
        info["labels"] = corpus.spell(shortlist)
        initial["head.targets"] = stack_vectors(vectors, shortlist)
        corpus.notes.append(
            f"The shortlist is the {len(shortlist):,} headwords that have a vector."
        )
    note_unknown_words(corpus, info)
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
    corpus.sample("seen", task.held_out)
