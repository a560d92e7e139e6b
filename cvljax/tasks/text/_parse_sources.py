"""Where the trees of the method `parsed` come from."""

from collections.abc import Sequence
from pathlib import Path

from cvljax._io.errors import InputError
from cvljax._io.run_folder import RunFolder
from cvljax.data._files import find_files
from cvljax.data.text._parses import holds_parses, match_parses, read_parses
from cvljax.data.text._sentence import Example, Sentence
from cvljax.tasks.text._parse import Parse
from cvljax.train import Trained, load_model
from cvljax.train._config import stored_task

SOURCES = "CoNLL-U files, SICK's .toks and .parents files, or a run of the task parse"


def _heads(source: Path, sentences: list[Sentence]) -> list[tuple[int, ...]]:
    if (run := RunFolder(source)).has("config"):
        parser, trained = (
            stored_task(Parse, run),
            Trained(load_model(Parse, source), run.info(), None),
        )
        return [heads for heads, _ in parser._parse(trained, [Example((s,)) for s in sentences])]
    with find_files(source) as files:
        parses = read_parses(files)
    if not parses:
        raise InputError(f"{source} has no parses. Give --parses: {SOURCES}.")
    return match_parses(sentences, parses, source)


def has_parses(path: Path | None) -> bool:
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
