"""What the agent saw before each action of an episode."""

import collections
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax._io.terminal import progress_bar
from cvljax.data._files import File, only
from cvljax.data._reading import Reading
from cvljax.data._split_names import in_order
from cvljax.data.episodes._episodes import Episode, Places
from cvljax.data.features import read_array
from cvljax.data.images import Pixels, Record, Regions, cached_regions, decode, is_image


def find_views(reading: Reading, places: Places, *, natural: bool) -> dict[str, list[File]]:
    """Each episode's array, or its images in the order of the numbers in their names."""
    found: dict[tuple[bool, str], dict[str, list[File]]] = collections.defaultdict(dict)
    for file in reading.files:
        (*folders, _), side = reading.path_of(file), file in reading.natural
        if file.name.endswith(".npy"):
            found[side, file.name.removesuffix(".npy")].setdefault("", []).append(file)
        elif folders and is_image(file):
            found[side, folders[-1].lower()].setdefault(in_order(file.name), []).append(file)
    sources = {}
    for name, place in sorted(places.items()):
        # The views of --natural may lie with the others.
        if not (own := found.get((natural, name.lower())) or found.get((False, name.lower()))):
            raise InputError(
                f"{place}: {reading.root} has no {name}.npy, and no folder {name} of images."
            )
        copies = [own[key] for key in ([""] if "" in own else sorted(own))]
        sources[name] = [only(files, name) for files in copies]
        reading.use(file for files in copies for file in files)
    return sources


def read_views(
    episodes: Sequence[Episode], places: Places, sources: dict[str, list[File]], size: int
) -> Regions:
    def views_of(name: str) -> NDArray[np.uint8]:
        if (first := sources[name][0]).name.endswith(".npy"):
            return fit_views(read_array(first), size, first)
        return np.stack([decode(file, file.read(), size) for file in sources[name]])

    stamps = [f"{name} {file.stamp}" for name, found in sources.items() for file in found]
    return store_views(episodes, places, [str(size), *stamps], views_of)


def store_views(
    episodes: Sequence[Episode],
    places: Places,
    stamps: Sequence[str],
    views_of: Callable[[str], NDArray[np.uint8]],
) -> Regions:
    def records() -> Iterator[Record]:
        with progress_bar("Reading episodes", len(places)) as show:
            for done, name in enumerate(sorted(places), 1):
                own = views_of(name)
                boxes = np.zeros((len(own), 4), np.float32)
                yield Record(name, own.reshape(len(own), -1), boxes, own.tobytes())
                show(done, "")

    views = cached_regions(["views", *stamps], records)
    counts = np.diff(views.offsets)
    for episode in episodes:
        require_views(episode, counts[views.index[episode.name]], places)
    return views


def require_views(episode: Episode, count: int, places: Places) -> None:
    if count != len(episode.actions):
        raise InputError(
            f"{places[episode.name]}: there are {len(episode.actions)} actions, but {count} "
            "views. Each action needs the view before it."
        )


def check_views(views: NDArray[np.uint8], source: object) -> NDArray[np.uint8]:
    if views.ndim != 4 or views.shape[3] != 3 or views.dtype != np.uint8 or not views.size:
        raise InputError(
            f"{source} must give uint8 of shape (views, height, width, 3), not {views.dtype} of "
            f"shape {views.shape}."
        )
    return views


def fit_views(views: NDArray[np.uint8], size: int, source: object) -> NDArray[np.uint8]:
    """Views `(count, size, size, 3)` from RGB bytes of any height and width."""
    if check_views(views, source).shape[1:3] == (size, size):
        return views
    return np.stack([decode(Pixels(view), b"", size) for view in views])
