"""Plain images in folders and zips, as grids of regions."""

import collections
import dataclasses
import hashlib
import io
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from cvljax._io.errors import InputError
from cvljax._io.terminal import progress_bar
from cvljax.data._files import File, only
from cvljax.data._limits import IMAGE_PIXELS, require_within
from cvljax.data.images._regions import Record, Regions, cached_regions
from cvljax.data.vqa._question import IMAGE_SUFFIX, image_key

Encoder = Callable[[NDArray[np.uint8]], NDArray[Any]]
"""From pixels `(batch, size, size, 3)` to a square grid of features `(batch, cells, width)`."""

_BATCH = 16
# Pillow would hand some other formats, such as EPS, to an outside program.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF")


class Source(Protocol):
    """Where an image's bytes are."""

    @property
    def stamp(self) -> str: ...

    def read(self) -> bytes: ...


@dataclasses.dataclass(frozen=True)
class Pixels:
    """An RGB image that is in memory already."""

    values: NDArray[np.uint8]

    @property
    def stamp(self) -> str:
        return hashlib.sha256(self.read()).hexdigest()

    def read(self) -> bytes:
        return self.values.tobytes()


def is_image(file: File) -> bool:
    return IMAGE_SUFFIX.search(file.name) is not None


def match_images(files: Iterable[File], keys: Iterable[str]) -> dict[str, File]:
    """The file of each key that has one. An unpacked image wins over one still in a zip."""
    candidates = collections.defaultdict(list)
    for file in filter(is_image, files):
        candidates[image_key(file.name)].append(file)
    return {
        key: only([f for f in found if f.member is None] or found, f"the image {key}")
        for key in sorted(keys)
        if (found := candidates.get(key))
    }


def is_jpeg(source: Source, content: bytes) -> bool:
    return not isinstance(source, Pixels) and content.startswith(b"\xff\xd8")


def open_image(source: Source, content: bytes) -> Image.Image:
    """Upright and in RGB, with white behind anything transparent."""
    if isinstance(source, Pixels):
        return Image.fromarray(source.values)
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
        require_within(image.width * image.height, IMAGE_PIXELS, "pixels", source)
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # Converting would clip it to white.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode in ("I", "F"):
            raise InputError(f"{source} has signed or 32-bit levels. Save it with 8 or 16 bits.")
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError(f"{source} is not an image, or its header is damaged.") from None
    except Exception as error:  # Each of Pillow's decoders raises types of its own.
        raise InputError(f"{source} cannot be decoded: {error}.") from None


def decode(source: Source, content: bytes, size: int) -> NDArray[np.uint8]:
    """Pixels, scaled to a square so that no object is cropped away."""
    if isinstance(source, Pixels) and source.values.shape[:2] == (size, size):
        return source.values
    return np.asarray(open_image(source, content).resize((size, size), Image.Resampling.BICUBIC))


def identity(source: Source, content: bytes, pixels: NDArray[np.uint8]) -> bytes:
    """JPEG decoders differ in rounding. Any other image is its pixels, however it is stored."""
    return content if is_jpeg(source, content) else pixels.tobytes()


def _grid_boxes(cells: int) -> NDArray[np.float32]:
    side = math.isqrt(cells)
    y, x = np.divmod(np.arange(cells), side)
    return np.array(np.stack([x, y, x + 1, y + 1], axis=1) / side, np.float32)


def read_images(
    images: Mapping[str, Source],
    size: int,
    encoder_name: str,
    make_encoder: Callable[[], Encoder],
) -> Regions:
    """The store of the images' grids. The encoder is made only if the cache lacks them."""

    def records() -> Iterator[Record]:
        encode, keys = make_encoder(), list(images)
        with progress_bar("Encoding images", len(keys)) as show:
            for start in range(0, len(keys), _BATCH):
                contents = {key: images[key].read() for key in keys[start : start + _BATCH]}
                pixels = np.stack([decode(images[key], c, size) for key, c in contents.items()])
                # A full batch every time, so that the encoder compiles once.
                grids = encode(np.resize(pixels, (_BATCH, *pixels.shape[1:])))
                for (key, content), own, grid in zip(contents.items(), pixels, grids, strict=False):
                    made_from = encoder_name.encode() + identity(images[key], content, own)
                    yield Record(key, grid, _grid_boxes(len(grid)), made_from)
                show(start + len(contents), "")

    stamps = [f"{key} {file.stamp}" for key, file in images.items()]
    return cached_regions([encoder_name, str(size), *stamps], records)


def to_patches(pixels: NDArray[np.uint8], patch: int) -> NDArray[np.uint8]:
    """An `Encoder` that only cuts the image up, for a model that learns from pixels."""
    batch, side = len(pixels), pixels.shape[1] // patch
    blocks = pixels.reshape(batch, side, patch, side, patch, 3).swapaxes(2, 3)
    return blocks.reshape(batch, side * side, patch * patch * 3)
