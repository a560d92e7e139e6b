"""Which image a name means, however a table or a file system spells its path."""

import collections
import itertools
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from cvljax._io.errors import InputError
from cvljax.data._files import ARCHIVE, File
from cvljax.data.images._decoding import is_image, without_suffix

T = TypeVar("T")

_Steps = tuple[str, ...]
"""A path from its end, in one spelling: the stem, then its folder, then that one's."""

# Stored runs hold images out by their keys, so this list must stay as it is.
_KEY_SUFFIX = re.compile(r"\.(jpe?g|png|bmp|webp|gif|tiff?)$")


def image_key(name: str | int) -> str:
    """What an image's id and its file name share: 42 for COCO_val2014_000000000042.jpg."""
    stem = _KEY_SUFFIX.sub("", re.split(r"[/\\]", str(name).strip().lower())[-1])
    number = re.fullmatch(r"(?:coco_[a-z]+\d{4}_)?(\d+)(?:\.0+)?", stem)
    return number[1].lstrip("0") or "0" if number else stem


def _tidy(name: str) -> str:
    path = posixpath.normpath(unicodedata.normalize("NFC", name.strip()).replace("\\", "/"))
    return re.sub(r"^(\.\./|/)+", "", path)


def _steps(name: str) -> _Steps:
    *folders, last = _tidy(name).casefold().split("/")
    return image_key(without_suffix(image_key(last))), *reversed(folders)


def _shared(one: Sequence[str], other: Sequence[str]) -> bool:
    """Whether one path is the end of the other."""
    return all(a == b for a, b in zip(one, other, strict=False))


def _last(name: str) -> str:
    return _tidy(name).rpartition("/")[2]


class Matched(NamedTuple, Generic[T]):
    keys: dict[str, str]
    """Each name's key: its stem, after as many folders as tell it from the other images."""
    found: dict[str, T]
    """By key, in order. A missing image is left out."""

    def by_name(self) -> dict[str, T]:
        return {name: self.found[key] for name, key in self.keys.items() if key in self.found}


class _Entry(NamedTuple, Generic[T]):
    path: str
    steps: _Steps
    value: T


class ImageIndex(Generic[T]):
    """Images by their paths or ids.

    Args:
        images: Each one's value, by its path or id.
        top: The name of the folder that the paths start from.
        distinct: Leaves out those of several values that are copies of another.
    """

    def __init__(
        self,
        images: Mapping[str, T] | Iterable[tuple[str, T]],
        top: str = "",
        distinct: Callable[[list[T]], list[T]] = list,
    ) -> None:
        pairs = images.items() if isinstance(images, Mapping) else images
        self._entries = [_Entry(_tidy(p), _steps(posixpath.join(top, p)), x) for p, x in pairs]
        self._distinct = distinct
        self._by_path: dict[str, list[int]] = collections.defaultdict(list)
        self._through: dict[_Steps, list[int]] = collections.defaultdict(list)
        self._ending: dict[_Steps, list[int]] = collections.defaultdict(list)
        for number, (path, steps, _) in enumerate(self._entries):
            self._by_path[path.casefold()].append(number)
            self._ending[steps].append(number)
            for length in range(1, len(steps) + 1):
                self._through[steps[:length]].append(number)

    def __len__(self) -> int:
        return len(self._entries)

    def match(self, names: Iterable[str], notes: list[str] | None = None) -> Matched[T]:
        """Find each name's image. Give all of a data set's names at once.

        With `notes`, folders are disregarded if they have all been renamed, and a note says so.
        """
        steps = {name: _steps(name) for name in sorted(set(names))}
        depth = self._trusted_depth(steps.values())
        chosen = {}
        for name, own in steps.items():
            if found := self._candidates(own[: depth if notes is not None else max(depth, 2)]):
                chosen[name] = self._choose(name, found)
        claims = collections.defaultdict(list)
        for name, number in chosen.items():
            claims[number].append(name)
        for number, sharing in claims.items():
            for name in self._mistaken(sharing, self._entries[number], steps):
                del chosen[name]
        moved = [n for n, i in chosen.items() if not _shared(steps[n][:2], self._entries[i].steps)]
        if moved and notes is not None:
            notes.append(
                f"The images are in other folders than the data says, so {len(moved):,} go by "
                f"their file names: {moved[0]} is {self._entries[chosen[moved[0]]].path}."
            )
        keys = _keys(steps, chosen)
        found_by_key = {keys[name]: self._entries[number].value for name, number in chosen.items()}
        return Matched(keys, {key: found_by_key[key] for key in sorted(found_by_key)})

    def _trusted_depth(self, asked: Iterable[_Steps]) -> int:
        """How many steps to compare. Above them no folder is shared: that is another machine's."""

        def levels(paths: Iterable[_Steps]) -> set[tuple[int, str]]:
            return {each for steps in paths for each in enumerate(steps)}

        shared = {level for level, _ in levels(asked) & levels(self._ending)}
        return next(level for level in itertools.count(1) if level not in shared)

    def _candidates(self, steps: _Steps) -> list[int]:
        shorter = (self._ending.get(steps[:length], []) for length in range(1, len(steps)))
        return [*self._through.get(steps, []), *itertools.chain(*shorter)]

    def _choose(self, name: str, found: list[int]) -> int:
        """The closest spelling, if that leaves one image."""
        if len(found) == 1:
            return found[0]
        whole, last, entries = _tidy(name), _last(name), self._entries

        def narrow(test: Callable[[str], bool]) -> list[int]:
            return [number for number in found if test(entries[number].path)] or found

        found = narrow(lambda path: path.casefold() == whole.casefold())
        # Between folders only the whole path decides: 1.jpg must not choose a/1.jpg over b/1.png.
        if len({entries[number].steps for number in found}) == 1:
            stem = without_suffix(last)
            found = narrow(lambda path: _same_suffix(path, last))
            found = narrow(lambda path: without_suffix(_last(path)).casefold() == stem.casefold())
            found = narrow(lambda path: without_suffix(_last(path)) == stem)
        values = self._distinct([entries[number].value for number in found])
        if len(values) > 1:
            listed = "".join(f"\n  {entries[number].path}" for number in found[:6])
            raise InputError(
                f"Different files could be the image {name}. Name it with its folder and suffix, "
                f"or keep one of:{listed}"
            )
        return next(number for number in found if entries[number].value is values[0])

    def _mistaken(self, names: list[str], entry: _Entry[T], steps: dict[str, _Steps]) -> list[str]:
        """Those of the names that were given one image, and mean a missing one."""
        longest = max(names, key=lambda name: len(steps[name]))
        for name in names:
            if not _shared(steps[name], steps[longest]):
                raise InputError(
                    f"{name} and {longest} are different images, but {entry.path} is the only one "
                    "by that name. Put each in its own folder."
                )
        # With 1.jpg and 1.png both named, the one file cannot stand for the other.
        suffixed = [name for name in names if without_suffix(_last(name)) != _last(name)]
        others = [name for name in suffixed if not _same_suffix(name, entry.path)]
        return others if len(others) < len(suffixed) else []


def _same_suffix(one: str, other: str) -> bool:
    def suffix(name: str) -> str:
        return name.strip().lower().rpartition(".")[2].replace("jpeg", "jpg").replace("tiff", "tif")

    return suffix(one) == suffix(other)


def _images_named(
    names: list[str], steps: dict[str, _Steps], chosen: dict[str, int]
) -> list[list[str]]:
    """Names of one stem, by the image that they mean. Without a file, a path's end is that path."""
    groups: dict[int | _Steps, list[str]] = collections.defaultdict(list)
    loose = {steps[name] for name in names if name not in chosen}
    inner = {own[:length] for own in loose for length in range(1, len(own))}
    longer = collections.defaultdict(list)
    for own in loose - inner:
        for length in range(1, len(own) + 1):
            longer[own[:length]].append(own)
    for name in names:
        ways = longer[steps[name]]
        groups[chosen.get(name, ways[0] if len(ways) == 1 else steps[name])].append(name)
    return list(groups.values())


def _keys(steps: dict[str, _Steps], chosen: dict[str, int]) -> dict[str, str]:
    by_stem = collections.defaultdict(list)
    for name, own in steps.items():
        by_stem[own[0]].append(name)
    keys: dict[str, str] = {}
    for names in by_stem.values():
        images = _images_named(names, steps, chosen) if len(names) > 1 else [names]
        if len(images) == 1:
            keys |= dict.fromkeys(names, min(map(image_key, names)))
            continue
        fullest = [max(each, key=lambda name: (len(steps[name]), len(name))) for each in images]
        ends = [[steps[name][:n] for n in range(1, len(steps[name]) + 1)] for name in fullest]
        counts = collections.Counter(itertools.chain(*ends))
        for each, name, ways in zip(images, fullest, ends, strict=True):
            unique = ("/".join(reversed(end)) for end in ways if counts[end] == 1)
            keys |= dict.fromkeys(each, next(unique, _tidy(name)))
    return keys


def _path_of(file: File, root: Path) -> str:
    """An archive is the folder that unpacking it would make. A compressor's suffix is dropped."""
    top = root if root.is_dir() else root.parent
    path = (file.path.relative_to(top) if file.path.is_relative_to(top) else file.path).as_posix()
    path = path if file.member is None else f"{ARCHIVE.sub('', path)}/{file.member}"
    return re.sub(r"(?i)\.(gz|bz2|xz)$", "", path)


def _distinct_files(files: list[File]) -> list[File]:
    """An unpacked image wins over the one still in its zip, and copies are one."""

    def is_unpacked(file: File) -> bool:
        if (member := file.member) is None:
            return False
        folders = file.path.parent.name, ARCHIVE.sub("", file.path.name)
        ends = (f"/{member}",) if "/" in member else tuple(f"/{x}/{member}" for x in folders)
        return any(f.member is None and f.path.absolute().as_posix().endswith(ends) for f in files)

    kept = [file for file in files if not is_unpacked(file)]
    kept.sort(key=lambda file: file.member is not None)
    if len(kept) == 1:
        return kept
    # Two that differ are enough, and a name such as source.jpg may fit thousands.
    first = kept[0].digest()
    return [kept[0], *itertools.islice((f for f in kept[1:] if f.digest() != first), 1)]


class FileIndex(ImageIndex[File]):
    """The pictures among a folder's files."""

    def __init__(self, files: Iterable[File], root: Path) -> None:
        pictures = [(_path_of(file, root), file) for file in files if is_image(file)]
        super().__init__(pictures, root.resolve().name if root.is_dir() else "", _distinct_files)
        self._root, self._folders = root, dict[File, str]()

    def beside(self, name: str, table: File, others: Iterable[File] = ()) -> str:
        """The path from the root, if `name` leads to a picture from the table's folder.

        So it is if the name leads to one from the folder of any of the `others`.
        """
        if not self._folder(table):
            return name
        paths = (self._from(each, name) for each in (table, *others))
        found = any(path.casefold() in self._by_path for path in paths)
        return self._from(table, name) if found else name

    def _folder(self, table: File) -> str:
        if table not in self._folders:
            self._folders[table] = posixpath.dirname(_path_of(table, self._root))
        return self._folders[table]

    def _from(self, table: File, name: str) -> str:
        return _tidy(f"{self._folder(table)}/{name.strip()}")
