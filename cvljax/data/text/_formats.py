"""The files that each text task reads."""

from collections.abc import Callable
from typing import NamedTuple

from cvljax.data._files import File
from cvljax.data._table import Columns, TableRow, plain_label
from cvljax.data.text import _wordnet
from cvljax.data.text._conllu import is_conllu, read_blocks
from cvljax.data.text._sentence import Example, tokenize
from cvljax.data.text._sst import is_sst, read_sst
from cvljax.data.text._tokenizer import Tokenizer


class Format(NamedTuple):
    wanted: str
    """What the files are, for messages."""
    columns: Columns
    """A table's sentences, and then its label."""
    recognises: Callable[[File], bool] = lambda file: False
    """Whether a file is in the task's own format, which `reads` reads."""
    reads: Callable[[File, Tokenizer], list[Example]] = lambda file, tokenizer: []

    def label(self, text: str, place: str) -> str:
        # A dictionary may define the word nan.
        return plain_label(text, place) if "label" in self.columns else text

    def example(self, row: TableRow, tokenizer: Tokenizer) -> Example:
        *texts, label = row.fields
        sentences = tuple(tokenize(text, row.place, tokenizer) for text in texts)
        return Example(sentences, self.label(label, row.place), more=row.more)


SENTIMENT = Format(
    "SST's train.txt, dev.txt and test.txt, a table with text and label, or a folder of .txt files "
    "for each class",
    {"text": ("sentence", "review", "phrase"), "label": ("sentiment", "class", "target")},
    is_sst,
    read_sst,
)
PAIRS = Format(
    "SNLI's or SICK's files, or a table with premise, hypothesis and label",
    {
        "premise": ("sentence1", "sentence_a"),
        "hypothesis": ("sentence2", "sentence_b"),
        "label": ("gold_label", "entailment_judgment", "entailment_label"),
    },
)
DEFINITIONS = Format(
    "WordNet's data.noun and its like, or a table with word and description",
    {"description": ("definition", "gloss", "text"), "word": ("headword", "label")},
    lambda file: file.name in _wordnet.NAMES,
    _wordnet.read_wordnet,
)
TREEBANK = Format(
    "a treebank's .conllu files",
    {},
    is_conllu,
    lambda file, tokenizer: [Example((block.parsed,)) for block in read_blocks(file, tokenizer)],
)
