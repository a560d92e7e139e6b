"""One reading of a data folder: which files give which split, and what became of the rest."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import TypeVar

from cvljax._io.errors import InputError
from cvljax.data import _split_names as names
from cvljax.data._files import File, find_files, only, rivals

S = TypeVar("S", bound=Sized)

NATURAL = "natural"
GENERATED = Path("generated data")
"""The root of a reading without files."""
TABLES = (".csv", ".tsv", ".tab", ".txt", ".json", ".jsonl", ".ndjson")
_OTHER_TABLES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".parquet", ".arrow", ".feather")
_NO_DATA = re.compile(
    r"readme|licen[cs]e|(?<![a-z])(pred(iction)?|result|metric|submission|log)s?\b"
)
_LISTED = 3


@dataclasses.dataclass(frozen=True)
class Selection:
    """What the user's flags say about the data."""

    where: Sequence[str] = ()
    """Each is COLUMN=VALUE."""
    natural: Path | None = None
    columns: Sequence[str] = ()
    """Each is ROLE=NAME."""
    images: Path | None = None


class Reading:
    """The files under `root`, and the account of what was done with each.

    Attributes:
        files: All of them.
        natural: Those of them that --natural names.
        images: The reading of --images, which gives no splits.
        notes: What readers and tasks have to say, for `finish`.
        sources: Where each split comes from, in words.
        named: Whether a name or a column gave a split.
        read_table: Whether --where and --columns had a table to apply to.
    """

    def __init__(
        self,
        root: Path,
        files: Sequence[File] = (),
        selection: Selection = Selection(),
        natural: Sequence[File] = (),
    ) -> None:
        self.root, self.selection = root, selection
        self.files = [*files, *natural]
        self.images: Reading | None = None
        self.notes: list[str] = []
        self.sources: dict[str, str] = {}
        self.named = self.read_table = False
        self.natural = set(natural)
        self._given: dict[str, dict[File, None]] = collections.defaultdict(dict)
        self._used: set[File] = set()
        # Files that are trained on although their names do not say train, and train alone.
        self._unsure: set[File] = set()
        self._skipped: dict[File, str] = {}
        self._doubts: dict[File, str] = {}
        self._dropped: dict[str, tuple[int, str]] = {}
        self._depth = len((root if root.is_dir() else root.parent).parts)

    def path_of(self, file: File) -> list[str]:
        """The folders and archives between the root and the file, and then its name."""
        depth = self._depth
        if file in self.natural:
            depth = len(Path(self.selection.natural or "").parent.parts)
        return [*file.path.parts[depth:], *(file.member.split("/") if file.member else ())]

    def is_open(self, file: File) -> bool:
        """Whether it has been neither used nor skipped."""
        return file not in self._used and file not in self._skipped

    def is_used(self, file: File) -> bool:
        return file in self._used

    def by_split(
        self, files: Iterable[File], *, ignore: int = 0, others: Sequence[str] = ()
    ) -> dict[str | None, list[File]]:
        """The files under the split that their path names, or under `None`.

        Args:
            files: Those that hold examples.
            ignore: How many names at the end of a path say nothing about its split.
            others: Further splits, which a file's own name may give.
        """
        mentions: dict[File, str | None] = {}
        paths = {file: self._naming(file, ignore) for file in files}
        if not ignore:
            titled = [path for file, path in paths.items() if path and file not in self.natural]
            titled = [path for path in titled if any(map(names.mention, names.words(path[-1])))]
            for path, name in zip(titled, names.after_title([p[-1] for p in titled]), strict=True):
                path[-1] = name
        for file, path in paths.items():
            own = next((x for x in others if x in names.words(self.path_of(file)[-1])), None)
            found = names.mention_in_path(path) or own
            mentions[file] = NATURAL if file in self.natural else found
        given = [file for file in mentions if file not in self.natural]
        if len(given) == 1 and names.is_topic((path := self.path_of(given[0]))[-1]):
            mentions[given[0]] = names.mention_in_path(path[:-1])
        evaluation, groups = names.settle_eval(mentions.values()), collections.defaultdict(list)
        for file, found in mentions.items():
            groups[evaluation if found == "eval" else found].append(file)
        self.named |= bool(groups.keys() - {None, NATURAL})
        joined = {file for file in groups.get("train", ()) if names.includes_val(paths[file])}
        if joined and (plain := [file for file in groups["train"] if file not in joined]):
            self.skip(joined, "it joins train and val, and train is there by itself")
            groups["train"] = plain
        elif "train" in groups:
            self._unsure |= joined
        else:
            self._unsure.update(groups.get(None, ()))
        return dict(groups)

    def _naming(self, file: File, ignore: int) -> list[str]:
        """The names that may give its split."""
        path = self.path_of(file)
        path = path[: max(len(path) - ignore, 0)]
        # A download called training_data.zip does not make all that it holds training data.
        whole = file.member is not None and file.path == self.root
        return path[1:] if whole and path and names.mention(path[0]) == "train" else path

    def choose(self, files: Iterable[File], *, others: Sequence[str] = ()) -> dict[str, list[File]]:
        """Each split's files in order, marked as used. Unnamed ones are train if no other is."""
        chosen = {}
        for split, own in self.parts_by_split(files, others).items():
            self.use(own, split or "train")
            chosen[split or "train"] = own
        return chosen

    def parts_by_split(
        self, files: Iterable[File], others: Sequence[str] = ()
    ) -> dict[str | None, list[File]]:
        """As `by_split`, without the files that must not be read. Rival versions are refused."""
        files = list(files)
        if natural := {file.digest() for file in files if file in self.natural}:
            copies = [f for f in files if f not in self.natural and f.digest() in natural]
            self.skip(copies, "it is a copy of --natural")
            files = [file for file in files if file not in copies]
        groups = self.by_split(files, others=others)
        if "train" in groups:
            self.skip(groups.pop(None, ()), "its name gives no split, and another is named train")
        order = [s for s in (None, "train", "val", "test", *others, NATURAL) if s in groups]
        return {split: self._parts(groups[split], split) for split in order}

    def _parts(self, files: list[File], split: str | None) -> list[File]:
        if len(files) > 1:
            distinct: dict[str, File] = {}
            for file in files:
                if (first := distinct.setdefault(file.digest(), file)) is not file:
                    self.skip([file], f"it is a copy of {self.describe([first])}")
            # SNLI and MultiNLI have each split in both formats.
            fuller = {names.stem(f.name) for f in files if f.name.endswith(".jsonl")}
            twins = [f for f in files if f.name.endswith(".txt") and names.stem(f.name) in fuller]
            self.skip(twins, "the .jsonl file of that name is read")
            files = [file for file in distinct.values() if file not in twins] or files[:1]
            files.sort(key=lambda file: names.in_order("/".join(self.path_of(file))))
        paths = list(map(self.path_of, files))
        if len(files) > 1 and split != NATURAL:
            numbered = split is not None or names.are_shards([path[-1] for path in paths])
            if not (numbered and names.are_parts(paths)):
                raise rivals(files, f"the {split or 'train'} split")
        if counts := names.missing_shards([path[-1] for path in paths]):
            raise InputError(f"{files[0]} is one of {counts[1]} parts, but there are {counts[0]}.")
        return files

    def use(self, files: Iterable[File], split: str | None = None) -> None:
        """Mark files as read, and as a source of `split`."""
        self._used.update(files := list(files))
        if split is not None and files:
            self._given[split].update(dict.fromkeys(files))

    def rename(self, split: str, name: str) -> None:
        """Count a split's files as those of another."""
        self._given[name] = self._given.pop(split, {})
        if split in self.sources:
            self.sources[name] = self.sources.pop(split)

    def only(self, files: Sequence[File], role: str, split: str | None = None) -> File:
        """The one file for `role`, marked as used. Any others must be copies of it."""
        self.use([file := only(files, role)], split)
        self.skip(files[1:], "it is a copy of one that is read")
        return file

    def skip(self, files: Iterable[File], why: str) -> None:
        """Mark files as left out on purpose. `why` is a clause about one file."""
        self._skipped.update(dict.fromkeys(files, why))

    def doubt(self, file: File, why: str) -> None:
        """Remember why a file that looks like data cannot be read, in case that matters."""
        self._doubts[file] = why

    def drop(self, place: str, why: str) -> None:
        """Count a row that is left out. `why` is a clause about one row."""
        count, first = self._dropped.get(why, (0, place))
        self._dropped[why] = count + 1, first

    def describe(self, files: Sequence[File]) -> str:
        """A few files by name, and more by their folders."""
        paths = [[*self._outside(file), *self.path_of(file)] for file in files]
        if len(paths) <= _LISTED:
            return _listed(["/".join(path) for path in paths])
        for depth in range(max(map(len, paths)), 0, -1):
            folders = list(dict.fromkeys("/".join(path[:-1][:depth]) for path in paths))
            if len(folders) <= _LISTED:
                break
        places = _listed([f"{folder}/" if folder else str(self.root) for folder in folders])
        return f"{len(paths):,} files in {places} (such as {paths[0][-1]})"

    def _outside(self, file: File) -> list[str]:
        """The folder of --natural, if a path without it could be taken for one under the root."""
        if file not in self.natural:
            return []
        folder = Path(self.selection.natural or "").resolve().parent
        return [] if folder == self.root.resolve() else [folder.name]

    def no_training(self, splits: Iterable[str], unit: str) -> InputError:
        """The error for data that has only held-out splits."""
        given = " and ".join(f"{name} {unit} ({self._source(name)})" for name in splits)
        return InputError(
            f"{self.root} has {given or f'unlabelled {unit}'}, but no train file. A name gives the "
            "split: to train on a file or folder, put train first in its name."
        )

    def _why_unread(self, file: File) -> str | None:
        """For a file that may hold examples."""
        if _NO_DATA.search(file.name.replace("_", " ")):
            return None
        if file.name.endswith(_OTHER_TABLES):
            return 'its format is not read. Save it as CSV (in Excel, "CSV UTF-8") or JSON Lines'
        otherwise = "it is not in a format that this task reads"
        return self._doubts.get(file, otherwise if file.name.endswith(TABLES) else None)

    def nothing(self, wanted: str) -> InputError:
        """The error for a folder without any examples. It names the files that came close."""
        close = [f for f in self.files if f in self._doubts or f.name.endswith(_OTHER_TABLES)]
        causes = {f: why for f in close if (why := self._why_unread(f))} | self._skipped
        listed = "".join(f"\n  {file}: {why}." for file, why in list(causes.items())[:6])
        return InputError(f"{self.root} has no usable file. Expected {wanted}.{listed}")

    def check(self) -> None:
        """Refuse to go on without a file that seems to hold a split, or a part of one."""

        def series(file: File) -> tuple[str, ...]:
            return tuple(re.sub(r"\d+", "0", name.lower()) for name in self.path_of(file))

        causes = {f: why for f in self.files if self.is_open(f) and (why := self._why_unread(f))}
        given = {*self._given, *self.sources}
        for file, why in causes.items():
            split = names.mention_in_path(self.path_of(file))
            split = NATURAL if file in self.natural else split
            split = names.settle_eval(given) if split == "eval" else split
            if split is None:
                continue
            if split not in given or series(file) in map(series, self._given.get(split, ())):
                raise InputError(
                    f"{file} seems to hold {split} data, but {why}. If it is not such data, "
                    f"move it out of {self.root}."
                )

    def complete(
        self,
        splits: dict[str, S],
        hold_out: Callable[[S], tuple[S, S]],
        count_shared: Callable[[S, S], int],
        overlap: str = "examples are in the training split too",
        *,
        keep_val: bool = False,
    ) -> None:
        """Add val and test where the files lack them, and put the splits in order.

        Args:
            splits: The given ones. They are changed in place.
            hold_out: From the training split, gives the rest and a held-out part.
            count_shared: How many examples of a split are in the training split.
            overlap: What those examples are, for a note.
            keep_val: Whether a given val split stays val when there is no test data.
        """
        self.check()
        if "train" not in splits:
            return
        if "test" not in splits and "val" in splits and not keep_val:
            splits["test"], self.sources["test"] = splits.pop("val"), self._source("val")
            self.notes.append("With no test data, the given validation split serves as test.")
        for name in [name for name in splits if name != "train"]:
            if shared := count_shared(splits[name], splits["train"]):
                if shared == len(splits[name]) and name in ("val", "test"):
                    self._require_sure(name, f"all {shared:,} {name} {overlap}")
                self.notes.append(f"{shared:,} {name} {overlap}.")
        for name in ("test", "val"):
            if name not in splits:
                splits["train"], splits[name] = hold_out(splits["train"])
                self.sources[name] = "the training data"
        for name in dict.fromkeys(("train", "val", "test", *splits)):
            splits[name] = splits.pop(name)

    def _require_sure(self, split: str, overlap: str) -> None:
        """trainval beside val, or all.csv beside test.csv, may well contain the other."""
        own = self._given.get(split, {})
        if unsure := [
            f for f in self._given.get("train", ()) if f in self._unsure and f not in own
        ]:
            raise InputError(
                f"In {self.root}, {self.describe(unsure)} would be trained on, but {overlap}. Keep "
                f"it or {self._source(split)}. To use both as they are, name the first train."
            )

    def _source(self, split: str) -> str:
        # A lone file that a stored run is tested on was read as train.
        files = self._given.get(split) or self._given.get("train", {})
        return self.sources.get(split) or self.describe(list(files)) or str(self.root)

    def unused(self) -> list[str]:
        """A note for each cause that left out rows or files."""
        notes = [
            f"1 row is left out, since {why}: {first}."
            if count == 1
            else f"{count:,} rows are left out, each since {why}. The first is {first}."
            for why, (count, first) in self._dropped.items()
        ]
        causes = collections.defaultdict(list)
        for file in self.files:
            if file not in self._used:
                why = self._skipped.get(file) or self._why_unread(file)
                causes[why or "this task has no use for it"].append(file)
        for why, files in causes.items():
            each = " each" * (len(files) > 1)
            notes.append(f"Not used: {self.describe(files)},{each} since {why}.")
        return notes + (self.images.unused() if self.images else [])

    def finish(self, sizes: Mapping[str, int], unit: str = "examples") -> list[str]:
        """All the notes: each split's size and source, the readers' own, and what was left out."""
        self.check()
        if self.selection.natural is not None and NATURAL not in sizes:
            raise InputError(f"--natural {self.selection.natural} gives this task no {unit}.")
        for flag in ("where", "columns"):
            if getattr(self.selection, flag) and not self.read_table:
                raise InputError(f"--{flag} is for CSV, TSV or JSON tables; {self.root} has none.")
        if self.images and all(map(self.images.is_open, self.images.files)) and self.images.files:
            raise InputError(f"--images {self.images.root} has nothing that goes with this data.")
        found = [f"{s}: {size:,} {unit} from {self._source(s)}." for s, size in sizes.items()]
        return [*found, *self.notes, *self.unused()]


def _listed(items: Sequence[str]) -> str:
    if len(items) > _LISTED:
        return f"{', '.join(items[:_LISTED])} and {len(items) - _LISTED:,} more"
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


@contextlib.contextmanager
def open_data(root: Path, selection: Selection = Selection()) -> Iterator[Reading]:
    """A reading of a folder, an archive or a file. Zips stay open until the context ends."""
    with contextlib.ExitStack() as stack:
        files, natural = stack.enter_context(find_files(root := Path(root))), list[File]()
        if selection.natural is not None:
            path = Path(selection.natural).expanduser()
            # It may be named from inside the data folder.
            path = path if path.exists() or not (root / path).exists() else root / path
            natural = stack.enter_context(find_files(path))
            selection = dataclasses.replace(selection, natural=path)
            real = {each: each.resolve() for each in {file.path for file in (*files, *natural)}}
            taken = {real[file.path] for file in natural}
            files = [file for file in files if real[file.path] not in taken]
        reading = Reading(root, files, selection, natural)
        if selection.images is not None:
            reading.images = stack.enter_context(open_data(Path(selection.images).expanduser()))
        yield reading
