"""How answers are compared: the official VQA accuracy, or exact match for a single answer."""

import functools
import re
from collections.abc import Sequence

THOUSANDS = r"[1-9]\d{0,2}(?:,\d{3})+"

_MARKS = ';/[]"{}()=+\\_-><@`,?!'
_NUMBERS = "zero one two three four five six seven eight nine ten"
_DIGITS = {"none": "0", **{word: str(value) for value, word in enumerate(_NUMBERS.split())}}

# The official scorer restores these when one apostrophe is missing.
_CONTRACTED = """
    ain't aren't can't couldn't could've couldn't've didn't doesn't don't hadn't hadn't've hasn't
    haven't he'd he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't
    mightn't've might've mustn't must've needn't not've o'clock oughtn't 'ow's'at shan't she'd've
    should've shouldn't shouldn't've somebody'd've somebody'll somebody's someone'd someone'd've
    someone'll someone's something'd something'd've something'll that's there'd there'd've there're
    there's they'd they'd've they'll they're they've 'twas wasn't we'd've we've weren't what'll
    what're what's what've when's where'd where's where've who'd who'd've who'll who's who've
    why'll why're why's won't would've wouldn't wouldn't've y'all y'all'll y'all'd've you'd
    you'd've you'll you're you've
"""
_RESTORED = {
    word[:i] + word[i + 1 :]: word
    for word in _CONTRACTED.split()
    for i, letter in enumerate(word)
    if letter == "'"
} | {"somebody'd": "somebodyd"}  # The official table has this one the wrong way round.


def _tidy(answer: str) -> str:
    return answer.replace("\n", " ").replace("\t", " ").strip()


@functools.lru_cache(maxsize=2**18)
def normalize(answer: str) -> str:
    """The official form: no punctuation or articles, digits for numbers, lower case."""
    original = answer = _tidy(answer)
    has_thousands = re.search(r"\d,\d", original) is not None
    for mark in _MARKS:
        drop = has_thousands or f"{mark} " in original or f" {mark}" in original
        answer = answer.replace(mark, "" if drop else " ")
    words = [_DIGITS.get(word, word) for word in re.sub(r"\.(?!\d)", "", answer).lower().split()]
    return " ".join(_RESTORED.get(word, word) for word in words if word not in ("a", "an", "the"))


@functools.lru_cache(maxsize=2**18)
def as_set(answer: str) -> str:
    """A comma-separated list in a form that ignores order, repeats, spacing and letter case.

    1,000 is one number, and equals 1000 and 1000.0.
    """
    answer = re.sub(rf"(?<![\d,.]){THOUSANDS}(?!,?\d)", lambda x: x[0].replace(",", ""), answer)
    items = {" ".join(item.casefold().split()) for item in answer.split(",")} - {""}
    return ", ".join(
        sorted({re.sub(r"^(-?\d+)(?:\.0+|(\.\d*[1-9])0+)$", r"\1\2", x) for x in items})
    )


@functools.lru_cache(maxsize=2**18)
def loosely(answer: str) -> str:
    """As `as_set`, for a model that writes freely: "Two." is 2, and "A cup" is "cup"."""
    # A WordPiece decoder writes 12:00 as "12 : 00".
    answer = re.sub(r"(?<=\w) ([-:'/.]) (?=\w)", r"\1", answer)
    bare = re.sub(r"^(?:an?|the) ", "", as_set(answer.strip().rstrip(".!") or answer))
    return bare if bare == "none" else _DIGITS.get(bare, bare)


def accuracy(prediction: str, answers: Sequence[str]) -> float:
    """The credit in [0, 1] for `prediction`.

    With several answers it is min(matches / 3, 1), averaged over leaving each answer out
    (Antol et al., 2015). With one it is an exact match, where lists compare as sets.
    """
    if len(answers) == 1:
        return float(as_set(prediction) == as_set(answers[0]))
    given = [_tidy(answer) for answer in answers]
    # The official scorer leaves unanimous answers as they are.
    if len(set(given)) > 1:
        matches = [normalize(answer) for answer in given].count(normalize(prediction))
    else:
        matches = given.count(_tidy(prediction))
    credit = matches * min(matches - 1, 3) + (len(given) - matches) * min(matches, 3)
    return credit / (3 * len(given))
