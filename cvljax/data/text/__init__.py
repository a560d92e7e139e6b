"""Text: its tokenizer, word vectors, labelled sentences and treebanks."""

from cvljax.data.text._glove import read_vectors
from cvljax.data.text._lexicon import vocabulary_notes
from cvljax.data.text._tokenizer import TOKENIZERS, Tokenizer, TokenizerName

__all__ = ["TOKENIZERS", "Tokenizer", "TokenizerName", "read_vectors", "vocabulary_notes"]
