"""Prepared tensorflow-datasets folders, read without TensorFlow and without the network."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from cvljax._io.errors import InputError, first_line
from cvljax._io.terminal import progress_bar
from cvljax.data._files import File
from cvljax.data._reading import Reading
from cvljax.data._split_names import mention, settle_eval
from cvljax.data._tfds.tfrecord import TFRecords

FORMAT = 1
"""Of what `prepare` writes. It stands in metadata.json."""

LABEL = ("label", "class", "target")

Kind = Literal["image", "text", "class", "integer", "float", "other"]


@functools.cache
def library() -> Any:
    """It takes seconds to import, so only those who use it do."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    # In some versions, making a builder would look things up in Google Cloud Storage.
    gcs_utils._is_gcs_disabled = True
    return tfds


class Feature(NamedTuple):
    path: tuple[str, ...]
    """Through nested dictionaries."""
    kind: Kind
    rank: int
    """Its axes, with those of the sequences that it is in. An image's own do not count."""
    connector: Any

    def __str__(self) -> str:
        return f"{'/'.join(self.path)} ({self.kind}{'[]' * self.rank})"


class Content(NamedTuple):
    """A data set on its way to being written."""

    features: dict[str, Any]
    splits: Mapping[str, Iterable[dict[str, Any]]]
    sources: Sequence[str] = ()
    """The names of the files that it is from, if a run must know them."""


def _flatten(connector: Any, path: tuple[str, ...] = (), rank: int = 0) -> Iterator[Feature]:
    kinds = library().features
    if isinstance(connector, kinds.Sequence):
        yield from _flatten(connector.feature, path, rank + 1)
    elif isinstance(connector, kinds.FeaturesDict):
        for name, inner in sorted(connector.items()):
            yield from _flatten(inner, (*path, name), rank)
    elif isinstance(connector, kinds.Image):
        yield Feature(
            path, "other" if connector.np_dtype == np.float32 else "image", rank, connector
        )
    elif type(connector) in (kinds.Tensor, kinds.Scalar, kinds.Text, kinds.ClassLabel):
        by_code: dict[str, Kind] = {"f": "float", "i": "integer", "u": "integer", "b": "integer"}
        kind = by_code.get(np.dtype(connector.np_dtype).kind, "text")
        kind = "class" if isinstance(connector, kinds.ClassLabel) else kind
        yield Feature(path, kind, rank + len(connector.shape), connector)
    else:
        yield Feature(path, "other", rank, connector)


@contextlib.contextmanager
def _reading(what: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # TFDS, protobuf and each file format raise types of their own.
        raise InputError(f"{what} cannot be read as TFDS data: {first_line(error)}") from None


class Shards:
    """One split's records."""

    def __init__(self, builder: Any, names: Sequence[str], folder: Path) -> None:
        from tensorflow_datasets.core.example_parser import ExampleParserNp

        name, info = "+".join(names), builder.info
        self.place = f"{folder}, split {name}"
        with _reading(self.place):
            paths = [folder / file for each in names for file in info.splits[each].filenames]
            if missing := [path for path in paths if not path.is_file()]:
                raise InputError(f"{missing[0]} is missing.")
            stamps = json.dumps([File(path).stamp for path in paths])
            self.stamp = hashlib.sha256(stamps.encode()).hexdigest()
            self._parser = ExampleParserNp(info.features.get_serialized_info())
            if info.file_format is None or info.file_format.value == "tfrecord":
                self._records: Any = TFRecords(paths)
            else:
                raw = library().decode.DeserializeMethod.RAW_BYTES
                self._records = builder.as_data_source(split=name, deserialize_method=raw)
            self.size, listed = len(self._records), sum(info.splits[n].num_examples for n in names)
        if self.size != listed:
            raise InputError(f"{self.place} has {self.size:,} records, but should have {listed:,}.")

    def __getitem__(self, index: int) -> "Row":
        with _reading(f"{self.place}, record {index + 1}"):
            return Row(self, index, self._parser.parse_example(self._records[index]))

    def __iter__(self) -> Iterator["Row"]:
        with progress_bar("Reading records", self.size, show=self.size > 5000) as show:
            for index in range(self.size):
                yield self[index]
                if index % 100 == 99 or index + 1 == self.size:
                    show(index + 1, "")


@dataclasses.dataclass(frozen=True)
class Row:
    shards: Shards
    index: int
    values: Any

    def __str__(self) -> str:
        return f"{self.shards.place}, record {self.index + 1}"

    def get(self, feature: Feature) -> Any:
        """Text, a number, an image's file as bytes, or lists of them; floats are an array.

        A class is its name, and `None` if the example has none.
        """
        connector = feature.connector

        def plain(value: Any) -> Any:
            if isinstance(value, list | np.ndarray):
                return [
                    plain(item) for item in (value if isinstance(value, list) else value.tolist())
                ]
            if feature.kind == "class":
                return None if value < 0 else connector.int2str(value)
            return value.decode() if feature.kind == "text" else value

        with _reading(self):
            value = functools.reduce(lambda inner, name: inner[name], feature.path, self.values)
            if feature.kind in ("float", "integer") and connector.shape:
                value = connector.decode_example_np(value)
            return np.asarray(value) if feature.kind == "float" else plain(value)


@dataclasses.dataclass(frozen=True)
class StoredImage:
    """An image inside a record. It stands in for a `File`, and holds none of its bytes."""

    shards: Shards
    index: int
    feature: Feature

    def __str__(self) -> str:
        return f"The image of {self.shards.place}, record {self.index + 1},"

    @property
    def stamp(self) -> str:
        return f"{self.shards.stamp} {self.index} {self.feature.path}"

    def read(self) -> bytes:
        return bytes(self.shards[self.index].get(self.feature))


class Prepared:
    def __init__(self, folder: Path, reading: Reading) -> None:
        self.folder, self._reading = folder, reading
        with _reading(folder):
            path = folder / "metadata.json"
            metadata = json.loads(path.read_bytes()) if path.exists() else {}
            self.format = metadata.get("cvljax_format", 0)
            """Zero for other people's sets."""
            self._check()
            visibility = library().core.visibility
            # The index of the community's data sets is on the network too.
            with visibility.set_availables_tmp([visibility.DatasetType.TFDS_PUBLIC]):
                self._builder = library().builder_from_directory(folder)
            self.features = list(_flatten(self._builder.info.features))
            self.sources = list(metadata["sources"]) if self.format else ["train"]

    def _check(self) -> None:
        if self.format > FORMAT:
            raise InputError(
                f"{self.folder} has format {self.format}, and this cvljax reads up to {FORMAT}. "
                "Upgrade cvljax."
            )

        def check_class(entry: dict[str, Any]) -> dict[str, Any]:
            # TFDS would import any module that is named here.
            for name in map(entry.get, ("pythonClassName", "python_class_name", "type")):
                if isinstance(name, str) and not name.startswith(
                    "tensorflow_datasets.core.features."
                ):
                    raise InputError(f"{self.folder} has a feature of the foreign class {name}.")
            # Some features keep further JSON as text.
            for text in (x for x in entry.values() if isinstance(x, str) and x.startswith("{")):
                json.loads(text, object_hook=check_class)
            return entry

        for name in ("features.json", "dataset_info.json"):
            content = json.loads((self.folder / name).read_bytes())
            content = content if name == "features.json" else content.get("features", {})
            json.loads(json.dumps(content), object_hook=check_class)

    def find(self, names: Sequence[str], kinds: Sequence[Kind], *ranks: int) -> Feature | None:
        """The first of `names` that is of a fitting kind and rank. "*" is the only one of those."""
        fitting = [f for f in self.features if f.kind in kinds and f.rank in (ranks or (0,))]
        for name in names:
            found = [f for f in fitting if name in ("*", f.path[-1].lower())]
            if len(found) == 1:
                return found[0]
        return None

    def need(self, names: Sequence[str], kinds: Sequence[Kind], *ranks: int) -> Feature:
        if (found := self.find(names, kinds, *ranks)) is None:
            wanted = " or ".join(f"{kind}{'[]' * max(ranks, default=0)}" for kind in kinds)
            named = " or ".join(name for name in names if name != "*")
            raise InputError(
                f"{self.folder} needs one feature named {named}, of the kind {wanted}. "
                f"It has {', '.join(map(str, self.features))}."
            )
        return found

    def labelled(self, shards: Shards, label: Feature, notes: list[str]) -> Iterator[Row]:
        """The records that have a class. Many public test splits have none."""
        lost = 0
        for row in shards:
            if row.get(label) is None:
                lost += 1
            else:
                yield row
        if lost:
            notes.append(f"{shards.place}: {lost:,} records have no label, and are left out.")

    def splits(self, *others: str) -> dict[str, Shards]:
        """Train, val and test, and any `others`.

        Splits such as validation_matched and validation_mismatched are joined, unless there is a
        plain one too. A note names those that are not read.
        """
        names, found = sorted(self._builder.info.splits), {}
        ours = {name: mention(name) or name for name in names}
        ours |= {name: settle_eval(ours.values()) for name in names if ours[name] == "eval"}
        for split in ("train", "val", "test", *others):
            fitting = [name for name in names if ours[name] == split]
            plain = [name for name in fitting if re.fullmatch("[a-z]+", name)]
            if len(plain) > 1 or (split == "train" and not plain and len(fitting) > 1):
                raise InputError(
                    f"In {self.folder}, {' and '.join(fitting)} could each be {split}."
                )
            if fitting := plain or fitting:
                found[split] = Shards(self._builder, fitting, self.folder)
                self._reading.sources.setdefault(split, found[split].place)
                ours |= dict.fromkeys(fitting, "")
        if unread := [name for name in names if ours[name]]:
            note = f"Not used: the split {', '.join(unread)} of {self.folder}."
            self._reading.notes += [note] * (note not in self._reading.notes)
        if not found:
            raise InputError(f"{self.folder} has no train, validation or test split, only {names}.")
        return found


def open_prepared(reading: Reading) -> Prepared | None:
    """The TFDS data set that is being read, if it is one."""
    files = [file for file in reading.files if file not in reading.natural]
    if (folder := _find_folder(files)) is None:
        return None
    reading.use(file for file in files if file.path.parent == folder)
    reading.skip(filter(reading.is_open, files), "it is one of TFDS's downloads")
    return Prepared(folder, reading)


def _find_folder(files: Sequence[File]) -> Path | None:
    described = (f for f in files if f.name == "dataset_info.json")
    marked = {(f.path, f.member) for f in files if f.name == "features.json"}
    folders = []
    for file in described:
        if file.member and (file.path, file.member.replace("dataset_info", "features")) in marked:
            raise InputError(f"{file.path} holds a TFDS data set. Unpack it first.")
        # TFDS has such a folder while it writes.
        if (file.path.with_name("features.json"), None) in marked:
            folders += [file.path.parent] * ("incomplete" not in file.path.parent.name)
    if len(folders) > 1:
        listed = "".join(f"\n  {folder}" for folder in folders[:6])
        raise InputError(f"There are several TFDS data sets. Give one of:{listed}")
    if not folders:
        return None
    # TFDS keeps its downloads beside its data sets.
    for file in files:
        if file.path.parent != folders[0] and "downloads" not in file.path.parts:
            raise InputError(
                f"There is both a TFDS data set, {folders[0]}, and other files, such as {file}. "
                "Give a folder with only the one or the others."
            )
    return folders[0]
