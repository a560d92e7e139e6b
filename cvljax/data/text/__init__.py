"""Text: its tokenizer, word vectors, labelled sentences and treebanks."""

from cvljax.data.text._conllu import Block, new_block
from cvljax.data.text._corpus import Corpus
from cvljax.data.text._formats import DEFINITIONS, PAIRS, SENTIMENT, TREEBANK, Format
from cvljax.data.text._glove import Vectors, find_vectors, read_vectors, stack_vectors
from cvljax.data.text._lexicon import count_words, list_words, vocabulary_notes
from cvljax.data.text._parses import PARSE_FILES, has_parses, read_trees
from cvljax.data.text._prepared import CONVERTERS
from cvljax.data.text._sentence import (
    MAX_WORDS,
    Example,
    Sentence,
    binary_tree,
    head_numbers,
    require_short,
    sentence_spans,
    tokenize,
)
from cvljax.data.text._sources import read_corpus, read_edits, read_pairs, read_texts
from cvljax.data.text._sst import add_phrases, keep_two_classes
from cvljax.data.text._tokenizer import TOKENIZERS, Tokenizer, TokenizerName

__all__ = [
    "CONVERTERS",
    "DEFINITIONS",
    "MAX_WORDS",
    "PAIRS",
    "PARSE_FILES",
    "SENTIMENT",
    "TOKENIZERS",
    "TREEBANK",
    "Block",
    "Corpus",
    "Example",
    "Format",
    "Sentence",
    "Tokenizer",
    "TokenizerName",
    "Vectors",
    "add_phrases",
    "binary_tree",
    "count_words",
    "find_vectors",
    "has_parses",
    "head_numbers",
    "keep_two_classes",
    "list_words",
    "new_block",
    "read_corpus",
    "read_edits",
    "read_pairs",
    "read_texts",
    "read_trees",
    "read_vectors",
    "require_short",
    "sentence_spans",
    "stack_vectors",
    "tokenize",
    "vocabulary_notes",
]
