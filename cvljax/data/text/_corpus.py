"""A text task's examples, by split."""

import dataclasses
from collections.abc import Callable

from cvljax._io.errors import InputError
from cvljax.data._hold_out import choose_share, complete_splits, shared_by
from cvljax.data.text._sentence import Example


@dataclasses.dataclass
class Corpus:
    splits: dict[str, list[Example]]
    notes: list[str]
    identity: dict[str, str]
    """The training file's name, and a digest of its examples."""

    def keep(self, test: Callable[[Example], bool], reason: str, *names: str) -> None:
        """Leave examples out of the named splits, or of all, and say so."""
        for name in [name for name in self.splits if name in names or not names]:
            before, self.splits[name] = self.splits[name], list(filter(test, self.splits[name]))
            if not self.splits[name]:
                raise InputError(f"Every {name} example {reason}, as does {before[0].place}.")
            if lost := len(before) - len(self.splits[name]):
                self.notes.append(
                    f"Of {len(before):,} {name} examples, {lost:,} are left out: each {reason}."
                )

    def complete(self, share: float, *, by_label: bool = False) -> None:
        """Make the splits that are missing. Equal texts stay together, or else equal labels."""
        self.notes += complete_splits(
            self.splits,
            lambda train: _hold_out(train, share, by_label),
            shared_by(lambda each: each.text),
        )


def _hold_out(
    examples: list[Example], share: float, by_label: bool
) -> tuple[list[Example], list[Example]]:
    pairs = [(example.label if by_label else example.text, example) for example in examples]
    held = choose_share({key for key, _ in pairs}, share)
    if not by_label:
        # A rare label must not leave the training split altogether.
        labels = {example.label for key, example in pairs if key not in held}
        held -= {key for key, example in pairs if example.label not in labels}
    if not held:
        raise InputError("There are too few different examples to hold any out.")
    return [x for key, x in pairs if key not in held], [x for key, x in pairs if key in held]
