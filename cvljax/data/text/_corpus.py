"""A text task's examples, by split."""

import collections
import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path

from cvljax._io.errors import InputError
from cvljax.data._hold_out import choose_share, shared_by
from cvljax.data._reading import Reading
from cvljax.data.text._sentence import Example

Splits = dict[str, list[Example]]


@dataclasses.dataclass
class Corpus:
    splits: Splits
    reading: Reading
    identity: dict[str, str]
    """The training file's name, a digest of its examples, and the record of each."""
    written: dict[str, str]
    """The examples' labels and relations are in lower case. This is how the files spell them."""

    @property
    def notes(self) -> list[str]:
        return self.reading.notes

    def add(self, name: str, examples: list[Example], source: object) -> None:
        self.splits[name], self.reading.sources[name] = examples, str(source)

    def use(self, path: Path, suffixes: tuple[str, ...] = ("",)) -> None:
        """Count the files under `path` as used, since another setting has them read."""
        files, path = self.reading.files, path.resolve()
        self.reading.use(
            file
            for file in filter(self.reading.is_open, files)
            if file.name.endswith(suffixes) and file.path.resolve().is_relative_to(path)
        )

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
        self.reading.complete(
            self.splits,
            lambda train: _hold_out(train, share, by_label),
            shared_by(lambda each: each.text),
        )

    def thin(self, share: float) -> None:
        """Keep a share of each label's training texts, and at least one."""
        if share == 1 or "train" not in self.splits:
            return
        texts = collections.defaultdict[str, set[str]](set)
        for example in self.splits["train"]:
            texts[example.label].add(example.text)
        kept = {label: choose_share(own, share) or own for label, own in texts.items()}
        self.splits["train"] = [x for x in self.splits["train"] if x.text in kept[x.label]]
        self.notes.append(f"--fraction keeps {share:.1%} of the training texts.")

    def sample(self, name: str, share: float) -> None:
        """Add a split of training examples."""
        texts = {example.text for example in self.splits["train"]}
        chosen = choose_share(texts, share) or texts
        self.add(name, [x for x in self.splits["train"] if x.text in chosen], "the training data")

    def spell(self, labels: Iterable[str]) -> list[str]:
        """The labels in order, as the files write them."""
        return [self.written.get(label, label) for label in sorted(labels)]

    def finish(self) -> list[str]:
        """Each split's size and source, the notes, and the files and rows that were not used."""
        return self.reading.finish({name: len(split) for name, split in self.splits.items()})


def fold_labels(splits: Splits) -> tuple[Splits, dict[str, str]]:
    """The examples with one form of each label, and that form's commonest spelling."""
    counts = collections.Counter[tuple[str, str]]()

    def fold(example: Example) -> Example:
        first, *others = example.sentences
        labels = example.label, *(first.relations or ())
        label, *relations = folded = list(map(first.tokenizer.fold, labels))
        counts.update(zip(folded, labels, strict=True))
        first = first._replace(relations=tuple(relations)) if relations else first
        return example._replace(sentences=(first, *others), label=label)

    folded = {name: list(map(fold, examples)) for name, examples in splits.items()}
    return folded, dict(pair for pair, _ in reversed(counts.most_common()))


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
