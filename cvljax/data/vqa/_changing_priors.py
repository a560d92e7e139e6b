"""A split whose sides give each type of question different answers (Agrawal et al., 2018)."""

import collections
import hashlib
from collections.abc import Sequence

from cvljax._io.errors import InputError
from cvljax.data.text import TOKENIZERS
from cvljax.data.vqa._answers import normalize
from cvljax.data.vqa._question import Question

Group = tuple[str, str]

# A group that would take the test side this far beyond its share goes to train.
_OVERSHOOT = 1.05


def group_of(question: Question) -> Group:
    return question.question_type, normalize(question.consensus) or question.consensus.lower()


def _concepts(text: str) -> set[str]:
    # So that a seed gives English the same split in every release.
    return set(TOKENIZERS["legacy" if text.isascii() else "unicode"].words(text))


def change_priors(
    questions: Sequence[Question], share: float, seed: int
) -> tuple[list[Question], list[Question]]:
    """The train and test sides. They depend on the questions and the seed, not on their order.

    Groups of one type and answer go to test in turn. After each, train gets the group that covers
    the most words of test's types and answers that train still lacks.
    """
    groups = list(map(group_of, questions))
    sizes = collections.Counter(groups)
    order = sorted(sizes, key=lambda group: hashlib.sha256(repr((seed, group)).encode()).digest())
    place = {group: index for index, group in enumerate(order)}
    concepts = {group: _concepts(" ".join(group)) for group in order}
    free: dict[str, set[Group]] = collections.defaultdict(set)
    for group in order:
        for word in concepts[group]:
            free[word].add(group)

    in_test: dict[Group, bool] = {}

    def assign(group: Group, test: bool) -> set[str]:
        in_test[group] = test
        for word in concepts[group]:
            free[word].remove(group)
        return concepts[group]

    taken, wanted = 0, share * len(questions)
    covered: set[str] = set()
    missing: set[str] = set()
    for group in order:
        if taken >= wanted:
            break
        if group in in_test or taken + sizes[group] > _OVERSHOOT * wanted:
            continue
        taken += sizes[group]
        missing = {word for word in missing | assign(group, True) if free[word]} - covered
        if votes := collections.Counter(other for word in missing for other in free[word]):
            covered |= assign(min(votes, key=lambda other: (-votes[other], place[other])), False)
    if not 0 < taken < len(questions):
        raise InputError(
            f"The {len(order):,} pairs of question type and answer cannot be split with "
            f"{share:.0%} in test, since no pair is ever divided. Try another share."
        )
    sides: tuple[list[Question], list[Question]] = [], []
    for question, group in zip(questions, groups, strict=True):
        sides[in_test.get(group, False)].append(question)
    return sides
