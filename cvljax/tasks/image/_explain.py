"""`predict` and `explain` for a run of the image task."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax._io.terminal import say
from cvljax.data import File, find_files
from cvljax.data.images import decode, is_image
from cvljax.report import Section
from cvljax.report._changes import draw_pixel_change
from cvljax.tasks._apply import apply, likeliest, require_few
from cvljax.tasks._smallest_change import Partners, smallest_change
from cvljax.train import Task, Trained
from cvljax.train._task import Rows


@dataclasses.dataclass(frozen=True, kw_only=True)
class Images:
    image: tuple[Path, ...] = ()
    """One or more image files, or folders or zips of them."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Query(Partners, Images):
    pass


@dataclasses.dataclass(frozen=True)
class _Files:
    """A `Split` that decodes only the images that a batch needs."""

    files: list[File]
    size: int

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        pixels = [decode(self.files[row], self.files[row].read(), self.size) for row in rows]
        return np.stack(pixels).astype(np.float32) / np.float32(255)


@contextlib.contextmanager
def _opened(query: Images, size: int) -> Iterator[_Files]:
    paths = [query.image] if isinstance(query.image, str | Path) else query.image
    if not paths:
        raise InputError("Give --image, with image files or folders of them.")
    with contextlib.ExitStack() as stack:
        files = []
        for path in (Path(each).expanduser() for each in paths):
            found = stack.enter_context(find_files(path))
            if not (own := [file for file in found if is_image(file) or file == File(path)]):
                raise InputError(f"{path} holds no image.")
            if others := sorted(set(found) - set(own), key=str):
                say(f"{len(others):,} files in {path} are not images, such as {others[0].name}.")
            files += own
        yield _Files(files, size)


def _probabilities(task: Task, model: Any, pixels: Array) -> Array:
    return jax.nn.softmax(model(pixels))


def _rows(task: Task, trained: Trained, images: _Files) -> Rows:
    found = zip(images.files, apply(_probabilities, task, trained.model, images), strict=True)
    return [{"image": str(file), **likeliest(trained.info, probs)} for file, probs in found]


def predict(task: Task, trained: Trained, query: Images, size: int) -> Rows:
    with _opened(query, size) as images:
        return _rows(task, trained, images)


def _logits(model: Any, pixels: Array, like: Array) -> Array:
    scores: Array = model(pixels.reshape(like.shape))
    return scores


def explain(task: Task, trained: Trained, query: Query, size: int) -> list[Section]:
    with _opened(query, size) as images:
        require_few(len(images))
        rows, pixels = _rows(task, trained, images), images[np.arange(len(images))]
    others, labels = query.draw(task, trained), trained.info["labels"]
    partners = jnp.asarray(others["pixels"]).reshape(-1, size * size, 3) / 255
    real, sections = jnp.ones(partners.shape[:2], bool), []
    for row, own in zip(rows, pixels, strict=True):
        text = [f"The label is {row['label']}, with probability {row['probability']:.3f}."]
        change = smallest_change(_logits, trained.model, own.reshape(-1, 3), own, partners, real)
        if change is None:
            text.append(f"It survives every move towards {len(partners)} real examples.")
            sections.append(Section(row["image"], text))
            continue
        kind = labels[others["label"][change.partner]]
        text.append(change.describe(f"an image of the class {kind}", len(partners), labels))
        if change.replaced.any():
            text.append(
                f"Taking {change.replaced.sum():,} of the {size * size:,} pixels from that image "
                f"outright changes it to {labels[change.replaced_answer]}."
            )
        figure = draw_pixel_change(
            own,
            np.asarray(partners[change.partner]).reshape(own.shape),
            change.mixed.reshape(own.shape),
            change.effects.reshape(size, size),
            change.replaced.reshape(size, size),
        )
        sections.append(Section(row["image"], text, figures={"The smallest change": figure}))
    return sections
