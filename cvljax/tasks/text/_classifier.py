"""A text's label from its word vectors, by an LSTM or a constituency TreeLSTM."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from cvljax.nn import _layers
from cvljax.nn._text import LSTM, WordVectors
from cvljax.tasks.text._binary_tree_lstm import BinaryTreeLSTM


class _Encoder(nnx.Module):
    def __init__(self, words: WordVectors, reader: LSTM | BinaryTreeLSTM) -> None:
        self.words, self.reader = words, reader


class TextClassifier(nnx.Module):
    def __init__(
        self,
        words: WordVectors,
        hidden: int,
        classes: int,
        *,
        tree: bool,
        dropout: float,
        rngs: nnx.Rngs,
    ) -> None:
        reader = (BinaryTreeLSTM if tree else LSTM)(words.fixed.shape[1], hidden, rngs=rngs)
        self.encoder, self.dropout = _Encoder(words, reader), dropout
        self.head = nnx.Linear(hidden, classes, rngs=rngs)

    def __call__(
        self, vectors: Array, rows: Any, keys: Array | None = None
    ) -> tuple[Array, Array | None]:
        """The scores of the text, and for a tree those of each word and merge, `(batch, n, 2, _)`.

        `rows` has `words`, which are negative in the padding, and for a tree `merges`.
        """

        def classify(states: Array, stream: int) -> Array:
            return self.head(_layers.dropout(states, self.dropout, keys, stream))

        if isinstance(reader := self.encoder.reader, LSTM):
            return classify(reader(vectors, rows["words"] >= 0)[:, -1], 2), None
        root, *parts = reader(vectors, rows["merges"])
        return classify(root, 2), classify(jnp.stack(parts, axis=2), 3)
