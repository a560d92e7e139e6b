"""From sentences to padded arrays, in buckets by length."""

import dataclasses
import re
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cvljax._io.errors import InputError
from cvljax.data import Padded, choose_widths
from cvljax.data.text import (
    MAX_WORDS,
    TOKENIZERS,
    Corpus,
    Example,
    binary_tree,
    require_short,
    sentence_spans,
)
from cvljax.tasks._apply import apply
from cvljax.tasks._data_settings import GroupSettings
from cvljax.tasks._groups import require_groups, score_groups
from cvljax.tasks.text._text import Info, TextSettings
from cvljax.train import Data, Trained
from cvljax.train._task import Rows

if TYPE_CHECKING:
    from cvljax.tasks.text._sentiment import Sentiment


Columns = Callable[[Any, Sequence[Example], Info], tuple[Info, Info]]
"""From a task, examples and `Data.info` to that task's own columns: by word, and by example."""

CLUES = 2**13
# Held-out batches are few, so a compilation costs them more than padding does.
_HELD_OUT_BUCKETS = 2


@dataclasses.dataclass(frozen=True)
class Texts(Padded):
    examples: Sequence[Example] = ()


def encode(
    task: TextSettings,
    examples: Sequence[Example],
    info: Info,
    columns: Columns,
    widths: Any = None,
) -> Texts:
    ids = {word: index for index, word in enumerate(info["words"])}
    sentences = [sentence for example in examples for sentence in example.sentences]
    by_word, by_example = columns(task, examples, info)
    by_word["words"] = [ids.get(word, 0) for s in sentences for word in s.spellings]
    if all(sentence.heads for sentence in sentences):
        by_word["heads"] = [head for sentence in sentences for head in sentence.heads or ()]
    lengths = np.array([len(s.words) for s in sentences]).reshape(len(examples), -1)
    longest = lengths.max(axis=1)
    widths = choose_widths(longest, _HELD_OUT_BUCKETS) if widths is None else widths
    by_word = {name: np.array(column, np.int32) for name, column in by_word.items()}
    buckets = widths[np.searchsorted(widths, longest)]
    return Texts(lengths, by_word, by_example, buckets, examples)


def to_data(
    task: TextSettings, corpus: Corpus, info: Info, initial: dict[str, Any], columns: Columns
) -> Data:
    def widths(splits: list[list[Example]], count: int) -> Any:
        lengths = [example.length for split in splits for example in split]
        return choose_widths(np.array(lengths), count)

    if isinstance(task, GroupSettings):
        require_groups(task, (x.more for split in corpus.splits.values() for x in split))
    # The held-out splits share their widths, and so their compilations.
    held_out = [split for name, split in corpus.splits.items() if name != "train"]
    shared, splits = widths(held_out, min(task.buckets, _HELD_OUT_BUCKETS)), {}
    for name, examples in corpus.splits.items():
        own = widths([examples], task.buckets) if name == "train" else shared
        splits[name] = encode(task, examples, info, columns, own)
    fingerprint = " ".join(split.digest() for split in splits.values())
    return Data(splits, info, fingerprint, corpus.finish(), initial=initial)


def _accuracy(task: Any, model: Any, batch: Any) -> Any:
    return task.evaluate(model, batch, None).metrics["accuracy"]


def group_scores(task: GroupSettings, model: Any, split: Any) -> Rows:
    if not isinstance(split, Texts):
        return ()
    cells = [example.more for example in split.examples]
    return score_groups(task, _accuracy, model, split, cells, task.group_by)


def apply_to(
    task: TextSettings,
    fn: Callable[[Any, Any, Any], Any],
    trained: Trained,
    examples: Sequence[Example],
    columns: Columns,
    longest: int = MAX_WORDS,
) -> list[Any]:
    """Each example's row of `fn(task, model, batch)`."""
    require_short(examples, longest)
    return apply(fn, task, trained.model, encode(task, examples, trained.info, columns))


def label_index(task: TextSettings, info: Info) -> dict[str, int]:
    """By the form that examples have. The run stores its labels as the files write them."""
    return {TOKENIZERS[task.tokenizer].fold(label): i for i, label in enumerate(info["labels"])}


def label_ids(task: TextSettings, examples: Sequence[Example], info: Info) -> Info:
    """The column of labels; empty for examples that have none."""
    ids, labels = label_index(task, info), info["labels"]
    for example in examples:
        if example.label and example.label not in ids:
            raise InputError(
                f"{example.place}: the label {example.label!r} is not among those of the training "
                f"split: {', '.join(labels[:10])}{' and more' * (len(labels) > 10)}."
            )
    if not examples[0].label:
        return {}
    return {"label": np.array([ids[example.label] for example in examples], np.int32)}


def label_columns(task: TextSettings, examples: Sequence[Example], info: Info) -> tuple[Info, Info]:
    return {}, label_ids(task, examples, info)


def sentiment_columns(
    task: "Sentiment", examples: Sequence[Example], info: Info
) -> tuple[Info, Info]:
    by_example = label_ids(task, examples, info)
    if task.model == "lstm":
        return {}, by_example
    ids = label_index(task, info)
    merges, labels = [], []
    for example in examples:
        known = {(a, b): ids.get(label, -1) for a, b, label in example.phrases}
        tree = binary_tree(example.length, known or sentence_spans(example.sentences[0].words))
        known.pop((0, example.length), None)
        # Beside each word stands one merge; the last word has none.
        for word, (start, middle, stop) in enumerate([*tree, (-1, -1, -1)]):
            merges.append((start, middle))
            labels.append((known.get((word, word + 1), -1), known.get((start, stop), -1)))
    return {"merges": merges, "phrase_labels": labels}, by_example


def _clues(word: str, spelling: str) -> list[int]:
    """Hashes of the endings and the shape, which stand in for part-of-speech tags."""
    shape = "".join(
        "A" if c.isupper() else "a" if c.isalpha() else "0" if c.isdigit() else c for c in word
    )
    features = spelling[-2:], spelling[-3:], re.sub(r"(.)\1+", r"\1\1", shape)
    return [zlib.crc32(f"{i}{x}".encode(errors="replace")) % CLUES for i, x in enumerate(features)]


def parse_columns(task: TextSettings, examples: Sequence[Example], info: Info) -> tuple[Info, Info]:
    sentences = [example.sentences[0] for example in examples]
    words, spelling = {w for s in sentences for w in s.words}, TOKENIZERS[task.tokenizer].spelling
    known = {word: _clues(word, spelling(word)) for word in words}
    columns: Info = {"clues": [known[word] for each in sentences for word in each.words]}
    if sentences[0].relations:
        ids = label_index(task, info)
        columns["relations"] = [ids.get(r, -1) for s in sentences for r in s.relations or ()]
    return columns, {}
