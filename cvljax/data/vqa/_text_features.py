"""Questions as sequences of given vectors, in the same kind of store as an image's regions."""

import hashlib
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax._io.terminal import progress_bar
from cvljax.data._files import File
from cvljax.data.images import Record, Regions, cached_regions, in_memory

TextEncoder = Callable[[Sequence[str]], Sequence[NDArray[Any]]]
"""From texts to each one's vectors `(tokens, width)`."""

_BATCH, _SMALL_BATCH, _FEW = 32, 4, 256


def _record(text: str, vectors: NDArray[Any], identity: bytes) -> Record:
    return Record(text, vectors, np.zeros((len(vectors), 4), np.float32), identity)


def _distinct(texts: Iterable[str]) -> tuple[list[str], str]:
    """With a stamp for the cache. Texts of like length are neighbours, which saves padding."""
    ordered = sorted(set(texts), key=lambda text: (len(text), text))
    return ordered, hashlib.sha256(ascii(ordered).encode()).hexdigest()


def encode_texts(
    texts: Iterable[str],
    encoder_name: str,
    make_encoder: Callable[[], TextEncoder],
    keep: bool = True,
) -> Regions:
    """The store of the texts' vectors, as `read_images` gives that of images."""
    ordered, stamp = _distinct(texts)
    few = not keep and len(ordered) <= _FEW

    def records() -> Iterator[Record]:
        encode, size = make_encoder(), _SMALL_BATCH if few else min(_BATCH, len(ordered))
        with progress_bar("Encoding questions", len(ordered), show=not few) as show:
            for start in range(0, len(ordered), size):
                batch = ordered[start : start + size]
                # A full batch every time, so that the encoder compiles once for each length.
                encoded = encode(batch + batch[-1:] * (size - len(batch)))
                for text, vectors in zip(batch, encoded, strict=False):
                    yield _record(text, vectors, encoder_name.encode())
                show(start + len(batch), "")

    if few:
        return in_memory(records())
    return cached_regions(["questions", encoder_name, stamp], records)


def _read_arrays(path: Path) -> tuple[list[str], NDArray[Any]]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            questions, features = arrays["questions"], arrays["features"]
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} is not an .npz file with the arrays questions and features: {error}."
        ) from None
    if questions.dtype.kind != "U" or questions.ndim != 1:
        raise InputError(f"questions in {path} must be a list of strings.")
    shaped = features.ndim in (2, 3) and len(features) == len(questions) and features.size
    if features.dtype.kind not in "fiu" or not shaped:
        raise InputError(
            f"features in {path} must be numbers of shape ({len(questions)}, width) or "
            f"({len(questions)}, tokens, width), not {features.dtype} of shape {features.shape}."
        )
    return questions.tolist(), features.reshape(len(features), -1, features.shape[-1])


def read_text_features(path: Path, texts: Iterable[str]) -> Regions:
    """The texts' vectors from an .npz file. Rows of zeros at a text's end are padding."""
    ordered, stamp = _distinct(texts)
    if not path.is_file():
        raise InputError(f"{path}, which should hold the questions' features, is not a file.")

    def records() -> Iterator[Record]:
        questions, features = _read_arrays(path)
        rows = {text.strip(): row for row, text in reversed(list(enumerate(questions)))}
        if missing := [text for text in ordered if text.strip() not in rows]:
            raise InputError(
                f"{path} has no features for {len(missing):,} of the questions, such as "
                f"“{missing[0]}”. Give --question-features a file that has them."
            )
        for text in ordered:
            vectors = features[rows[text.strip()]].astype(np.float32)
            if not np.isfinite(vectors).all():
                raise InputError(f"{path} has NaN or an infinity for “{text}”.")
            vectors = vectors[: np.flatnonzero(vectors.any(axis=1)).max(initial=0) + 1]
            yield _record(text, vectors, vectors.tobytes())

    return cached_regions(["questions", File(path).stamp, stamp], records)
