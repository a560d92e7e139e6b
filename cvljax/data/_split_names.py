"""Which split a name gives, and which files are parts of one split."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import PurePath

_SPELLINGS = {
    "train": r"train(?:ing|val|dev)?",
    "val": r"(?:mini)?val|valid(?:ation|ate)?|dev(?:el)?|trial",
    "test": r"(?:dev)?test(?:ing|dev|std|a|b)?|h[oe]ldout",
    "eval": r"eval(?:uation)?",
}
_WORD = re.compile(
    "[xy]?(?:"
    + "|".join(f"(?P<{split}>{spelling})" for split, spelling in _SPELLINGS.items())
    + ")(?:[xy]|set|data(?:set)?|images|imgs|split)?"
)
_SHARD = re.compile(r"(\d+)-of-(\d+)")
_VERSION = re.compile(r"(?<![a-z])(?:v|ver|version|rev|fold|seed|run|split)[-_ .]?\d")


def words(name: str) -> list[str]:
    """Its runs of letters in lower case, with CamelCase divided."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


@functools.lru_cache(maxsize=2**12)
def mention(name: str) -> str | None:
    """As `split_of`, but eval stays apart, since its meaning depends on the other splits."""
    found: list[str | None] = []
    name = re.sub(r"(?i)(h[oe]ld)[-_ ]out", r"\1out", unicodedata.normalize("NFKC", name))
    for run in re.findall(r"[A-Za-z]+", name):
        if whole := _WORD.fullmatch(run.lower()):
            found.append(whole.lastgroup)
        else:
            # SemEval and ClinicalTrial are names of other things.
            inner = (_WORD.fullmatch(w) for w in words(run) if not w.startswith(("eval", "trial")))
            found += [match.lastgroup for match in inner if match]
    if found[:1] == ["train"] and "test" in found:
        return None
    return found[0] if found else None


def split_of(name: str) -> str | None:
    """The first of train, val and test that the name mentions. train_test gives none."""
    return "test" if (found := mention(name)) == "eval" else found


def is_plain(name: str) -> bool:
    """Whether it names a split and nothing else: test1 and test_images, but not test_tube."""
    return _WORD.fullmatch("".join(words(name))) is not None


def includes_val(parts: Sequence[str]) -> bool:
    """Whether the name that gives the path's split joins train and val, as trainval does."""
    name = next(filter(mention, reversed(parts)), "")
    joined = re.search(r"train(ing)?(and|plus)?(val|dev)", "".join(words(name)))
    return mention(name) == "train" and joined is not None


def after_title(names: Sequence[str]) -> list[str]:
    """Without their common start, if the rest gives the splits: tweet_eval_{train,test}."""
    divided = [words(name) for name in names]
    places = enumerate(zip(*divided, strict=False))
    start = next((place for place, each in places if len(set(each)) > 1), 0)
    rests = [" ".join(each[start:]) for each in divided]
    found = set(map(mention, rests))
    return rests if start and "train" in found and None not in found else list(names)


def mention_in_path(parts: Sequence[str]) -> str | None:
    return next(filter(None, map(mention, reversed(parts))), None)


def split_in_path(parts: Sequence[str]) -> str | None:
    """That of the innermost name that gives one."""
    return next(filter(None, map(split_of, reversed(parts))), None)


def is_topic(name: str) -> bool:
    """Whether evaluation is what the file is about, as in course_evaluation.csv."""
    *before, last = words(stem(name)) or [""]
    return last == "evaluation" and bool(before) and not any(map(mention, before))


def settle_eval(mentions: Iterable[str | None]) -> str:
    """What eval stands for beside these: val if only that is lacking, and otherwise test."""
    given = set(mentions)
    return "val" if "test" in given and "val" not in given else "test"


def stem(name: str) -> str:
    """In lower case, without the suffixes of its format and its compression."""
    return PurePath(re.sub(r"\.(gz|bz2|xz)$", "", name.lower())).stem


def in_order(name: str) -> str:
    """A key that sorts part2 before part10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name.lower())


def are_shards(names: Sequence[str]) -> bool:
    """Whether they differ only in a number that counts up from 0 or 1."""
    stems = sorted(map(stem, names), key=in_order)
    if len({re.sub(r"\d+", "", _SHARD.split(each)[0]) for each in stems}) > 1:
        return False
    numbers = zip(*(map(int, re.findall(r"\d+", each)) for each in stems), strict=False)
    counts = [tuple(range(first, first + len(stems))) for first in (0, 1)]
    return not any(map(_VERSION.search, stems)) and any(each in counts for each in numbers)


def are_versions(names: Iterable[str]) -> bool:
    """Whether they are numbered as alternatives are: v1 and v2, or fold1 and fold2."""
    return len({found[0] for name in names if (found := _VERSION.search(name.lower()))}) > 1


def are_parts(paths: Sequence[Sequence[str]]) -> bool:
    """Whether files that name one split are its parts, rather than rival versions of it.

    Parts lie in the split's own folder, or side by side with a word or a number each: test_a and
    test_b. In train and train_small, train_v1 and train_v2, or a/train and b/train, they do not.
    """

    def home(path: Sequence[str]) -> tuple[str, ...]:
        named = [index for index, name in enumerate(path[:-1]) if mention(name)]
        return tuple(path[: named[-1] + 1] if named and not mention(path[-1]) else path[:-1])

    homes = set(map(home, paths))
    if len(homes) > 1:
        return False
    depth = len(homes.pop())
    names = ["/".join([*path[depth:-1], stem(path[-1])]).lower() for path in paths]
    if are_versions(names):
        return False
    if are_shards([path[-1] for path in paths]):
        return True
    pieces = [set(re.findall(r"[^\W\d_]+|\d+", name)) for name in names]
    return not any(x <= y for x in pieces for y in pieces if x is not y)


def missing_shards(names: Sequence[str]) -> tuple[int, int] | None:
    """How many there are and should be, if names such as train-00000-of-00002 say some lack."""
    found = [match for name in names if (match := _SHARD.search(name))]
    present, total = len({match[1] for match in found}), max((int(m[2]) for m in found), default=0)
    return (present, total) if present < total else None
