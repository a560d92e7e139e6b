"""What the tasks on sentences share: words and length buckets."""

import abc
import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from cvljax._io.errors import InputError
from cvljax.data._padded import Padded, choose_widths
from cvljax.data._sources import read_corpus
from cvljax.data.text import TOKENIZERS
from cvljax.data.text._corpus import Corpus
from cvljax.data.text._files import Format
from cvljax.data.text._glove import Vectors, find_vectors, stack_vectors
from cvljax.data.text._lexicon import count_words, list_words
from cvljax.data.text._sentence import MAX_WORDS, Example, require_short, spelling
from cvljax.nn._layers import dropout
from cvljax.nn._text import WordVectors
from cvljax.tasks._apply import apply
from cvljax.tasks._optimized import Optimized
from cvljax.train import Data, Output, Step
from cvljax.train._task import require_positive, require_range

Info = dict[str, Any]

# Held-out batches are few, so a compilation costs them more than padding does.
_HELD_OUT_BUCKETS = 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextTask(Optimized):
    """A task whose model has its `WordVectors` at `encoder.words`."""

    select: ClassVar[str] = "accuracy"
    maximize: ClassVar[bool] = True
    _format: ClassVar[Format]
    _longest: ClassVar[int] = MAX_WORDS
    _directions: ClassVar[int] = 2

    glove: Path | None = None
    """A file of word vectors, in GloVe's text format. Without it they start at random."""
    tune_words: bool = True
    """Whether training changes the word vectors."""
    embedding: int = 50
    """The width of a word's vector, without --glove."""
    min_word_count: int = 2
    """Rarer training words become the unknown word, unless --glove has them."""
    extra_words: int = 30_000
    """How many of the first words in --glove the run keeps for new sentences."""
    max_words: int = 64
    """Longer sentences are not trained on, and a note counts them. They are still scored."""
    buckets: int = 3
    """How many lengths the training sentences are padded to. Each costs one compilation."""
    held_out: float = 0.1
    """The share of the training file for a val or test split that the files lack."""
    hidden: int = 64
    """The width of a word's state, with both directions of the LSTM."""
    dropout: float = 0.3
    """On the word vectors and on the states."""
    word_dropout: float = 0.05
    """The chance that training replaces a word by the unknown word."""
    learning_rate: float = 4e-3
    """The first step's rate."""

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = ("embedding", "min_word_count", "max_words", "buckets", "hidden")
        require_positive(self, *sizes, "held_out")
        require_range(self, 0, 1, "held_out", "dropout", "word_dropout")
        require_range(self, 0, math.inf, "extra_words")
        require_range(self, 1, self._longest + 1, "max_words")
        if self.hidden % self._directions:
            raise InputError(f"hidden must be even, for two directions, not {self.hidden}.")

    def _read(self, path: Path | None, info: Info | None) -> Corpus:
        if path is None:
            raise InputError(f"{self.name} needs --data, a folder with {self._format.wanted}.")
        return read_corpus(path, self._format, info["trained_on"] if info else None)

    def _split(self, corpus: Corpus, *, by_label: bool = False) -> None:
        most = self._longest
        corpus.keep(lambda x: x.length <= most, f"has more than {most:,} words", "train")
        corpus.complete(self.held_out, by_label=by_label)
        reason = f"has more words than --max-words, {self.max_words}"
        corpus.keep(lambda example: example.length <= self.max_words, reason, "train")
        for examples in corpus.splits.values():
            require_short(examples, most)

    def _vectors(self, corpus: Corpus, more: Sequence[str] = ()) -> Vectors:
        if self.glove is None:
            return {}
        met = count_words(example for split in corpus.splits.values() for example in split)
        return find_vectors(Path(self.glove), {*met, *more}, TOKENIZERS["legacy"], self.extra_words)

    def _describe(self, corpus: Corpus, vectors: Vectors) -> tuple[Info, dict[str, Any]]:
        """The vocabulary's part of `Data.info`, and of `Data.initial`."""
        counts = count_words(corpus.splits["train"])
        info = list_words(counts, self.min_word_count, list(vectors))
        info |= {"trained_on": corpus.identity, "embedding": self.embedding}
        if not vectors:
            return info, {}
        table = stack_vectors(vectors, info["words"])
        share = sum(n for word, n in counts.items() if word in vectors) / counts.total()
        corpus.notes.append(f"{share:.1%} of the training text has a vector in {self.glove}.")
        return {**info, "embedding": table.shape[1]}, {"encoder.words.fixed": table}

    def _columns(self, examples: Sequence[Example], info: Info) -> tuple[Info, Info]:
        """The task's own columns of a `Padded`: by word, and by example."""
        return {}, {}

    def _encode(self, examples: Sequence[Example], info: Info, widths: Any = None) -> Padded:
        ids = {word: index for index, word in enumerate(info["words"])}
        sentences = [sentence for example in examples for sentence in example.sentences]
        by_word, by_example = self._columns(examples, info)
        by_word["words"] = [ids.get(spelling(word), 0) for s in sentences for word in s.words]
        if all(sentence.heads for sentence in sentences):
            by_word["heads"] = [head for sentence in sentences for head in sentence.heads or ()]
        lengths = np.array([len(s.words) for s in sentences]).reshape(len(examples), -1)
        longest = lengths.max(axis=1)
        widths = choose_widths(longest, _HELD_OUT_BUCKETS) if widths is None else widths
        by_word = {name: np.array(column, np.int32) for name, column in by_word.items()}
        return Padded(lengths, by_word, by_example, widths[np.searchsorted(widths, longest)])

    def _data(self, corpus: Corpus, info: Info, initial: dict[str, Any]) -> Data:
        def widths(splits: list[list[Example]], count: int) -> Any:
            lengths = [example.length for split in splits for example in split]
            return choose_widths(np.array(lengths), count)

        # The held-out splits share their widths, and so their compilations.
        held_out = [split for name, split in corpus.splits.items() if name != "train"]
        shared, splits = widths(held_out, min(self.buckets, _HELD_OUT_BUCKETS)), {}
        for name, examples in corpus.splits.items():
            own = widths([examples], self.buckets) if name == "train" else shared
            splits[name] = self._encode(examples, info, own)
        fingerprint = " ".join(split.digest() for split in splits.values())
        return Data(splits, info, fingerprint, corpus.notes, initial=initial)

    def _word_vectors(self, info: Info, rngs: nnx.Rngs) -> WordVectors:
        tuned = info["tuned"] if self.tune_words else 0
        return WordVectors(len(info["words"]), tuned, info["embedding"], rngs=rngs)

    def _embed(self, words: WordVectors, ids: Array, keys: Array | None) -> Array:
        """With dropout from streams 0 and 1 of the keys."""
        kept = dropout(jnp.ones(ids.shape), self.word_dropout, keys, 0) > 0
        return dropout(words(jnp.where(kept & (ids > 0), ids, 0)), self.dropout, keys, 1)

    def _apply(
        self,
        fn: Callable[[Any, Any, Any], Any],
        model: Any,
        info: Info,
        examples: Sequence[Example],
    ) -> list[Any]:
        """Each example's row of `fn(task, model, batch)`."""
        require_short(examples, self._longest)
        return apply(fn, self, model, self._encode(examples, info))


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnePassTask(TextTask):
    """A text task whose evaluation is its loss without dropout."""

    @abc.abstractmethod
    def _output(self, model: Any, batch: Any, keys: Array | None) -> Output:
        """The loss and metrics. Only training has keys."""

    def loss(self, model: Any, batch: Any, step: Step) -> Output:
        return self._output(model, batch, step.keys)

    def evaluate(self, model: Any, batch: Any, step: Step) -> Output:
        return self._output(model, batch, None)


def label_ids(examples: Sequence[Example], labels: Sequence[str]) -> Info:
    """The column of labels; empty for examples that have none."""
    ids = {label: index for index, label in enumerate(labels)}
    for example in examples:
        if example.label and example.label not in ids:
            raise InputError(
                f"{example.place}: the label {example.label!r} is not among those of the training "
                f"split: {', '.join(labels[:10])}{' and more' * (len(labels) > 10)}."
            )
    if not examples[0].label:
        return {}
    return {"label": np.array([ids[example.label] for example in examples], np.int32)}


def list_labels(corpus: Corpus) -> list[str]:
    counts = collections.Counter(example.label for example in corpus.splits["train"])
    labels = sorted(counts)
    if len(labels) < 2:
        raise InputError(f"Every training example has the label {labels[0]!r}; two are needed.")
    listed = ", ".join(f"{label} ({count:,})" for label, count in counts.most_common(10))
    corpus.notes.append(f"Training has {len(labels):,} labels: {listed}.")
    return labels
