"""From a data set's files to a tensorflow-datasets folder."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cvljax._io.errors import InputError
from cvljax._io.storage import Location, locked, staged
from cvljax._io.terminal import progress_bar, say
from cvljax.data import episodes, features, text, vqa
from cvljax.data import images as pictures
from cvljax.data._fetch.catalogue import CATALOGUE
from cvljax.data._reading import Reading, Selection, open_data
from cvljax.data._tfds.prepared import FORMAT, Content, library, open_prepared

_VERSION = f"{FORMAT}.0.0"
_SHARD = 10_000
CONVERTERS: Mapping[str, Callable[[Reading], Content]] = {
    name: convert
    for kind in (vqa, pictures, text, features, episodes)
    for name, convert in kind.CONVERTERS.items()
}


def prepare(
    name: str,
    data: Location | None = None,
    out: Location | None = None,
    *,
    images: Location | None = None,
    where: Sequence[str] = (),
    columns: Sequence[str] = (),
) -> Path:
    """Turn a data set's files into a TFDS data set, with the splits that the files give.

    Args:
        name: A public data set, or the kind of your own, as `cvljax prepare --help` lists them.
        data: The folder with its files; data/NAME by default.
        out: A TFDS data folder; prepared by default. The set goes in NAME/1.0.0 under it.
        images: For VQA, where the images or their region features are, if not under `data`.
        where: Keeps the records of a table that match each COLUMN=VALUE.
        columns: Names a table's columns, each as ROLE=NAME.

    Returns:
        The set's own folder, which a task takes as its data.
    """
    kind = CATALOGUE[name].kind if name in CATALOGUE else name
    if kind is None:
        raise InputError(f"{name} goes with another data set, and is not prepared alone.")
    if kind not in CONVERTERS:
        known = [*(each for each, entry in CATALOGUE.items() if entry.kind), *CONVERTERS]
        raise InputError(f"There is no data set or kind {name!r}. Choose from {', '.join(known)}.")
    root, name = Path(data or Path("data", name)).expanduser(), name.replace("-", "_")
    folder = Path(out or "prepared").expanduser() / name / _VERSION
    if folder.resolve().is_relative_to(root.resolve()):
        raise InputError(
            f"{folder} is inside {root}, which could then not be read. Choose another --out."
        )
    if folder.exists():
        raise InputError(f"{folder} exists. Remove it first, or choose another --out.")
    chosen = Selection(where=where, columns=columns, images=Path(images) if images else None)
    with open_data(root, chosen) as reading:
        if prepared := open_prepared(reading):
            raise InputError(f"{prepared.folder} is prepared already.")
        content = CONVERTERS[kind](reading)
        reading.finish({})  # What it would refuse is refused before the writing.
        with locked(folder.with_name(".lock"), f"Another process is writing {folder}."):
            sizes = _write(name, content, folder)
    for note in reading.finish(sizes, "records"):
        say(note)
    return folder


def _counted(examples: Iterable[Any], split: str, sizes: dict[str, int]) -> Iterator[Any]:
    with progress_bar(f"Writing {split}", None) as show:
        for sizes[split], example in enumerate(examples, 1):
            yield example
            show(sizes[split], "")


def _write(name: str, content: Content, folder: Path) -> dict[str, int]:
    """Returns each split's number of records.

    A builder would hold the first gigabyte in memory, and need TensorFlow for any more.
    """
    tfds, sizes = library(), dict[str, int]()
    with staged(folder) as partial:
        partial.mkdir()
        info = tfds.core.DatasetInfo(
            builder=tfds.core.DatasetIdentity(name, tfds.core.Version(_VERSION), partial, "cvljax"),
            description="Prepared by cvljax. The terms of its source still hold.",
            features=tfds.features.FeaturesDict(content.features),
            metadata=tfds.core.MetadataDict(cvljax_format=FORMAT, sources=list(content.sources)),
            # In the files' order, a run is the same whichever of the two it reads.
            disable_shuffling=True,
        )
        writer = tfds.core.SequentialWriter(info, _SHARD, file_format="array_record")
        for split, examples in content.splits.items():
            writer.initialize_splits([theirs := split.replace("val", "validation")])
            writer.add_examples({theirs: _counted(examples, split, sizes)})
        writer.close_all()
    return sizes
