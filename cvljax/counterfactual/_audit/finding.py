"""What an audit returns."""

from collections.abc import Hashable
from typing import Any, Literal, NamedTuple, Self

from cvljax.counterfactual._audit.intervals import Estimate

Verdict = Literal["shortcut", "none found", "too little data"]


class _Fields(NamedTuple):
    type: Hashable
    replaced: str
    examples: int
    survival: float
    error: float
    chance: float
    flagged: bool


class Finding(_Fields):
    """One group of examples under the replacement of one modality. Shares are from 0 to 1.

    It unpacks to its first seven attributes. Those from `accuracy` on need labels, and are `None`
    without them.

    Attributes:
        type: The group.
        replaced: The modality that was taken from another example.
        examples: How many of the group were asked.
        survival: How often the answer stayed the same.
        error: The standard error of that.
        chance: How often an answer equals that to another of the group's replaced examples.
        flagged: Whether the verdict is "shortcut".
        verdict: "shortcut", "none found" or "too little data".
        reason: The grounds for it, in a sentence.
        survived: `survival`, with its interval.
        accuracy: On the examples as they are.
        accuracy_replaced: Against the same labels, with the modality replaced.
        contribution: The first less the second.
        commonest: The group's commonest label.
        accuracy_common: On the examples with that label.
        accuracy_rare: On the others.
        favourite: The answer that mistakes lean to most; `None` if each wording has its own.
        lean: How often the favourite is given in place of another answer, less how often that
            other is given in place of the favourite.
    """

    _cleared: bool = False
    _enough: bool = False
    reason: str = ""
    survived: Estimate | None = None
    accuracy: Estimate | None = None
    accuracy_replaced: Estimate | None = None
    contribution: Estimate | None = None
    commonest: Any = None
    accuracy_common: Estimate | None = None
    accuracy_rare: Estimate | None = None
    favourite: Any = None
    lean: Estimate | None = None

    @property
    def verdict(self) -> Verdict:
        return "shortcut" if self.flagged else "none found" if self._cleared else "too little data"

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, verdict={self.verdict!r})"

    def _with(self, **details: Any) -> Self:
        vars(self).update(details)
        return self
