"""From a data set's files to a tensorflow-datasets folder."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from cvljax._io.errors import InputError
from cvljax._io.storage import Location, locked, staged
from cvljax._io.terminal import progress_bar, say
from cvljax.data import episodes, features, text
from cvljax.data import images as pictures
from cvljax.data._fetch.catalogue import CATALOGUE, KINDS
from cvljax.data._files import File, find_files
from cvljax.data._reading import open_data
from cvljax.data._tfds.prepared import FORMAT, Content, find_prepared, library
from cvljax.data.vqa import _prepared as _prepared_questions

_VERSION = f"{FORMAT}.0.0"
_SHARD = 10_000
_CONVERTERS: Mapping[str, Callable[[list[File], Path], Content]] = {
    "vqa": _prepared_questions.convert,
}
_BY_READING = {
    **pictures.CONVERTERS,
    **features.CONVERTERS,
    **episodes.CONVERTERS,
    **text.CONVERTERS,
}


def prepare(
    name: str,
    data: Location | None = None,
    out: Location | None = None,
    *,
    images: Location | None = None,
) -> Path:
    """Turn a data set's files into a TFDS data set, with the splits that the files give.

    Args:
        name: A public data set, or the kind of your own, as `cvljax prepare --help` lists them.
        data: The folder with its files; data/NAME by default.
        out: A TFDS data folder; prepared by default. The set goes in NAME/1.0.0 under it.
        images: For VQA, where the images or bottom-up features are, if not under `data`.

    Returns:
        The set's own folder, which a task takes as its data.
    """
    kind = CATALOGUE[name].kind if name in CATALOGUE else name
    if kind is None:
        raise InputError(f"{name} goes with another data set, and is not prepared alone.")
    if kind not in KINDS:
        known = [*(each for each, entry in CATALOGUE.items() if entry.kind), *KINDS]
        raise InputError(f"There is no data set or kind {name!r}. Choose from {', '.join(known)}.")
    if images is not None and kind != "vqa":
        raise InputError(f"--images is for VQA data, and {name} is not.")
    root, name = Path(data or Path("data", name)).expanduser(), name.replace("-", "_")
    folder = Path(out or "prepared").expanduser() / name / _VERSION
    if folder.resolve().is_relative_to(root.resolve()):
        raise InputError(
            f"{folder} is inside {root}, which could then not be read. Choose another --out."
        )
    if folder.exists():
        raise InputError(f"{folder} exists. Remove it first, or choose another --out.")
    with contextlib.ExitStack() as stack:
        files = (reading := stack.enter_context(open_data(root))).files
        if prepared := find_prepared(files):
            raise InputError(f"{prepared.folder} is prepared already.")
        convert: Any = _CONVERTERS.get(kind)
        if images is not None:
            found = stack.enter_context(find_files(Path(images).expanduser()))
            convert = functools.partial(convert, pictures=found)
        content = convert(files, root) if convert else _BY_READING[kind](reading)
        if not convert:
            reading.check()
        for note in content.notes if convert else [*reading.notes, *reading.unused()]:
            say(note)
        with locked(folder.with_name(".lock"), f"Another process is writing {folder}."):
            _write(name, content, folder)
    return folder


def _counted(examples: Iterable[Any], title: str) -> Iterator[Any]:
    with progress_bar(title, None) as show:
        for done, example in enumerate(examples, 1):
            yield example
            show(done, "")


def _write(name: str, content: Content, folder: Path) -> None:
    """A builder would hold the first gigabyte in memory, and need TensorFlow for any more."""
    tfds = library()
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
            writer.initialize_splits([split := split.replace("val", "validation")])
            writer.add_examples({split: _counted(examples, f"Writing {split}")})
        writer.close_all()
