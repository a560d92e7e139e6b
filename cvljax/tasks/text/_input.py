"""The raw sentences that `predict` and `explain` are given."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from cvljax._io.errors import InputError
from cvljax.data.text import TOKENIZERS, Block, Example, new_block, read_texts, tokenize
from cvljax.tasks._data_settings import selection
from cvljax.tasks.text._text import TextSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sentences:
    text: tuple[str, ...] = ()
    """One or more sentences, each in quotes."""
    file: Path | None = None
    """Or a file: one sentence per line, CoNLL-U, SST's trees, or a table with the field text."""

    def _read(self, task: TextSettings) -> Sequence[Example | Block]:
        if (self.file is None) == (self.text == ()):
            raise InputError("Give either --text or --file.")
        tokenizer = TOKENIZERS[task.tokenizer]
        found: Sequence[Example | Block]
        if self.file is None:
            texts = enumerate([self.text] if isinstance(self.text, str) else self.text, 1)
            found = [Example((tokenize(x, f"--text, sentence {n}", tokenizer),)) for n, x in texts]
        else:
            found = read_texts(Path(self.file).expanduser(), tokenizer, selection(task))
        if not found:
            raise InputError(f"{self.file or '--text'} has no sentence.")
        return found

    def examples(self, task: TextSettings) -> list[Example]:
        """Without labels, and with any trees that the file gives."""
        return [
            x if isinstance(x, Example) else Example((x.parsed if x.has_heads else x.sentence,))
            for x in self._read(task)
        ]

    def blocks(self, task: TextSettings) -> list[Block]:
        return [
            x if isinstance(x, Block) else new_block(x.sentences[0], number)
            for number, x in enumerate(self._read(task), 1)
        ]
