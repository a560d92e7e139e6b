"""The raw sentences that `predict` and `explain` are given."""

import dataclasses
from pathlib import Path

from cvljax._io.errors import InputError
from cvljax.data._files import File
from cvljax.data._table import read_records
from cvljax.data.text._conllu import Block, is_conllu, new_block, read_blocks
from cvljax.data.text._files import SENTIMENT
from cvljax.data.text._sentence import Example, tokenize
from cvljax.data.text._sst import is_sst, read_sst

_TEXT = {"text": (*SENTIMENT.columns["text"], "description", "definition")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sentences:
    text: tuple[str, ...] = ()
    """One or more sentences, each in quotes."""
    file: Path | None = None
    """Or a file: one sentence per line, CoNLL-U, SST's trees, or a table with the field text."""

    def blocks(self) -> list[Block]:
        if (self.file is None) == (self.text == ()):
            raise InputError("Give either --text or --file.")
        if self.file is None:
            texts = [self.text] if isinstance(self.text, str) else self.text
            blocks = [_raw(f"--text, sentence {n}", text) for n, text in enumerate(texts, 1)]
        else:
            blocks = _read(File(Path(self.file)))
        if not blocks:
            raise InputError(f"{self.file or '--text'} has no sentence.")
        return blocks

    def examples(self) -> list[Example]:
        """Without labels, and with any trees that the file gives."""
        blocks = self.blocks()
        if self.file is not None and is_sst(file := File(Path(self.file))):
            return [
                Example(each.sentences, "", tuple((a, b, "") for a, b, _ in each.phrases))
                for each in read_sst(file)
            ]
        return [Example((b.parsed if b.has_heads else b.sentence,)) for b in blocks]


def _raw(place: str, text: str) -> Block:
    return new_block(text, tokenize(text, place))


def _read(file: File) -> list[Block]:
    if is_conllu(file):
        return list(read_blocks(file))
    if is_sst(file):
        sentences = (example.sentences[0] for example in read_sst(file))
        return [new_block(" ".join(each.words), each) for each in sentences]
    if file.name.endswith((".csv", ".tsv", ".jsonl")) or SENTIMENT.is_table(file):
        return [_raw(place, text) for place, (text,) in read_records(file, _TEXT)]
    return [_raw(place, text) for place, text in file.placed_lines()]
