"""Pictures in any format that Pillow decodes itself, as RGB pixels."""

import contextlib
import dataclasses
import functools
import hashlib
import io
import re
import warnings
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from cvljax._io.errors import InputError
from cvljax.data._files import File
from cvljax.data._limits import IMAGE_PIXELS, require_within

# Pillow recognises these, but hands them to another program or to none.
_NOT_DECODED = ("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF")
_SIGNATURE = re.compile(rb"(?s)\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*")
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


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


@functools.cache
def _formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in Image.ID if name not in _NOT_DECODED)


@functools.cache
def _suffixes() -> frozenset[str]:
    return frozenset(x for x, name in Image.registered_extensions().items() if name in _formats())


def without_suffix(name: str) -> str:
    """Only a picture's suffix is removed."""
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix.lower() in _suffixes() else name


def is_image(file: File) -> bool:
    """By its suffix, or by its first bytes if it has none that could name a format."""
    if without_suffix(file.name) != file.name:
        return True
    if re.search(r"\.[a-z][a-z0-9]{1,7}$", file.name):
        return False
    try:
        return _SIGNATURE.match(file.start(12)) is not None
    except InputError:
        return False


def is_jpeg(source: Source, content: bytes) -> bool:
    return not isinstance(source, Pixels) and content.startswith(b"\xff\xd8")


def _without_metadata(content: bytes) -> bytes:
    """A PNG's or a JPEG's pixels alone. Any other file stays as it is."""
    if content.startswith(b"\x89PNG"):
        kept, start = [content[:8]], 8
        while start < len(content):
            end = start + 12 + int.from_bytes(content[start : start + 4])
            kept += [content[start:end]] * (content[start + 4 : start + 8] in _PNG_PIXEL_CHUNKS)
            start = end
        return b"".join(kept)
    if content.startswith(b"\xff\xd8"):
        kept, start = [content[:2]], 2
        while (marker := content[start : start + 2]) > b"\xff\xc0" and marker != b"\xff\xda":
            end = start + 2 + int.from_bytes(content[start + 2 : start + 4])
            # The segments APP0 and APP14, on either side of these, say what the colours mean.
            kept += [content[start:end]] * (not b"\xff\xe1" <= marker <= b"\xff\xed")
            start = end
        return b"".join([*kept, content[start:]])
    return content


def _load(source: Source, content: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(content), formats=_formats())
    require_within(image.width * image.height, IMAGE_PIXELS, "pixels", source)
    image.load()
    return image


def _upright(image: Image.Image) -> Image.Image:
    """Unlike `ImageOps.exif_transpose`, this does not rewrite the other tags, which can fail."""
    turn = None
    with contextlib.suppress(Exception):  # Pillow's EXIF parser raises many types.
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _eight_bits(levels: NDArray[np.generic], sixteen: bool) -> Image.Image:
    """Pillow's own conversion would clip these to white."""
    if sixteen:
        return Image.fromarray((levels.astype(np.uint16) >> 8).astype(np.uint8))
    values = levels.astype(np.float64)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    if levels.dtype.kind == "f" and low >= 0 and high <= 1:
        low, high = 0, 1
    shares = np.nan_to_num((values - low) / (high - low or 1)).clip(0, 1)
    return Image.fromarray(np.rint(255 * shares).astype(np.uint8))


def _to_rgb(image: Image.Image) -> Image.Image:
    # Pillow widens a 16-bit PGM to 32 bits.
    sixteen = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    image = _upright(image)
    if sixteen or image.mode in ("I", "F"):
        image = _eight_bits(np.asarray(image), sixteen)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def as_pixels(picture: Image.Image | NDArray[Any]) -> Pixels:
    """A picture in memory, read as its file would be."""
    if isinstance(picture, np.ndarray):
        if (
            picture.dtype != np.uint8
            or picture.ndim < 2
            or picture.shape[2:] not in ((), (3,), (4,))
        ):
            raise InputError(
                "An array of pixels must be uint8 of shape (height, width, 3), not "
                f"{picture.dtype} of shape {picture.shape}."
            )
        picture = Image.fromarray(picture)
    return Pixels(np.asarray(_to_rgb(picture)))


def open_image(source: Source, content: bytes) -> Image.Image:
    """Upright and in RGB, with white behind anything transparent."""
    if isinstance(source, Pixels):
        return Image.fromarray(source.values)
    try:
        # Pillow warns of bad metadata, and of sizes for which we have a limit.
        with warnings.catch_warnings(action="ignore"):
            try:
                return _to_rgb(_load(source, content))
            except InputError:
                raise
            except Exception:
                return _to_rgb(_load(source, _without_metadata(content)))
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
