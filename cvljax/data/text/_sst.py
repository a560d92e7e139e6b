"""The Stanford Sentiment Treebank: one bracketed tree per line, with a label on every phrase."""

import re

from cvljax._io.errors import InputError
from cvljax.data._files import File
from cvljax.data.text._corpus import Corpus
from cvljax.data.text._sentence import Example, Sentence
from cvljax.data.text._tokenizer import Tokenizer

LABELS = ("very negative", "negative", "neutral", "positive", "very positive")


def is_sst(file: File) -> bool:
    start = file.start(4096).replace(b"\0", b"")
    return file.name.endswith(".txt") and bool(re.search(rb"(?m)^\W*\(\d +[(\S].*\)\)", start))


def read_sst(file: File, tokenizer: Tokenizer) -> list[Example]:
    return [_tree(line, place, tokenizer) for place, line in file.placed_lines()]


def _tree(line: str, place: str, tokenizer: Tokenizer) -> Example:
    words: list[str] = []
    opened: list[tuple[int, str]] = []
    phrases: list[tuple[int, int, str]] = []
    # A no-break space stays inside its word.
    tokens = iter(re.findall(r"[()]|[^() \t]+", line))
    for token in tokens:
        if not opened and (phrases or token != "("):
            raise InputError(
                f"{place}: expected one tree in brackets, but found {token!r} outside."
            )
        if token == "(":
            if (label := next(tokens, "")) not in tuple("01234"):
                raise InputError(f"{place}: a phrase's label is {label!r}, not 0 to 4.")
            opened.append((len(words), LABELS[int(label)]))
        elif token == ")":
            start, label = opened.pop()
            if start == len(words):
                raise InputError(f"{place}: a phrase is empty.")
            phrases.append((start, len(words), label))
        else:
            words.append(token)
    if opened:
        raise InputError(f"{place}: the tree is cut short, with {len(opened)} brackets open.")
    sentence = Sentence(tuple(words), place, tokenizer=tokenizer)
    return Example((sentence,), phrases[-1][2], tuple(phrases))


def keep_two_classes(corpus: Corpus) -> None:
    """Leave out SST's neutral sentences and phrases, and merge the degrees of the others."""

    def merged(example: Example) -> Example:
        if not example.phrases:
            return example
        phrases = [
            (a, b, "" if label == "neutral" else label.split()[-1])
            for a, b, label in example.phrases
        ]
        return Example(example.sentences, example.label.split()[-1], tuple(phrases))

    corpus.keep(lambda example: not example.phrases or example.label != "neutral", "is neutral")
    corpus.splits = {name: list(map(merged, split)) for name, split in corpus.splits.items()}


def add_phrases(corpus: Corpus) -> None:
    """Add each distinct phrase of the training sentences as an example."""
    sentences = corpus.splits.get("train", [])
    met, phrases = {example.sentences[0].words for example in sentences}, []
    for example in sentences:
        for start, stop, label in example.phrases:
            if label and (phrase := example.sentences[0].part(start, stop)).words not in met:
                met.add(phrase.words)
                phrases.append(Example((phrase,), label))
    if phrases:
        corpus.splits["train"] = sentences + phrases
        corpus.notes.append(f"{len(phrases):,} phrases join {len(sentences):,} training sentences.")
