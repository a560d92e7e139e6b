"""Questions and answers as arrays."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cvljax.data.text import Tokenizer
from cvljax.data.vqa._answers import accuracy, as_set, normalize
from cvljax.data.vqa._question import ANSWER_TYPES, Question

PADDING, UNKNOWN = 0, 1


def list_words(texts: Sequence[str], min_count: int, tokenizer: Tokenizer) -> list[str]:
    counts = collections.Counter(word for text in texts for word in tokenizer.words(text))
    return ["<padding>", "<unknown>", *sorted(w for w in counts if counts[w] >= min_count)]


def list_answers(questions: Sequence[Question], min_count: int) -> list[str]:
    """The frequent consensus answers, each in its commonest spelling."""
    spellings: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for question in questions:
        form = as_set if len(question.answers) == 1 else normalize
        spellings[form(question.consensus)][question.consensus] += 1
    return [
        min(counts, key=lambda spelling: (-counts[spelling], spelling))
        for _, counts in sorted(spellings.items())
        if counts.total() >= min_count
    ]


def encode_words(
    texts: Sequence[str], words: Sequence[str], width: int, tokenizer: Tokenizer
) -> NDArray[np.int32]:
    word_ids = {word: index for index, word in enumerate(words)}
    tokens = np.full((len(texts), width), PADDING, np.int32)
    for row, text in enumerate(texts):
        ids = [word_ids.get(word, UNKNOWN) for word in tokenizer.words(text)[:width]]
        tokens[row, : len(ids)] = ids
    return tokens


def encode(
    questions: Sequence[Question],
    words: Sequence[str],
    answers: Sequence[str],
    width: int,
    tokenizer: Tokenizer,
) -> dict[str, NDArray[Any]]:
    """Word ids, each question's answers that earn credit, that credit, and the answer type."""
    by_form: dict[str, set[int]] = collections.defaultdict(set)
    by_official: dict[str, set[int]] = collections.defaultdict(set)
    for index, answer in enumerate(answers):
        by_form[as_set(answer)].add(index)
        by_form[normalize(answer)].add(index)
        by_official[normalize(answer)].add(index)

    tokens = encode_words([question.text for question in questions], words, width, tokenizer)
    credits = []
    for question in questions:
        form, listed = (as_set, by_form) if len(question.answers) == 1 else (normalize, by_official)
        near = {i for answer in set(question.answers) for i in listed.get(form(answer), ())}
        credits.append({i: accuracy(answers[i], question.answers) for i in sorted(near)})

    # VQA has ten answers; one width for every split saves compilations.
    slots = max(10, *map(len, credits))
    answer_ids = np.zeros((len(questions), slots), np.int32)
    scores = np.zeros((len(questions), slots), np.float32)
    for row, credit in enumerate(credits):
        answer_ids[row, : len(credit)] = list(credit)
        scores[row, : len(credit)] = list(credit.values())
    kinds = np.array([ANSWER_TYPES.index(q.answer_type) for q in questions], np.int32)
    return {"tokens": tokens, "answers": answer_ids, "scores": scores, "answer_type": kinds}
