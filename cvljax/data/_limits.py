"""The most that the readers take. Each is far above the public data sets; see docs/data.md."""

from cvljax._io.errors import InputError

TEXT_BYTES = 2**31
"""Of a text file that is read whole."""
BINARY_BYTES = 2**34
"""Of an array or an image."""
LINE_BYTES = 2**26
"""Of a line of a file that is read as a stream, and so may be of any size."""
FIELD_CHARACTERS = 2**17
"""Of a sentence, a question or a label. It is the limit of Python's csv module."""
IMAGE_PIXELS = 170_000_000
"""Pillow refuses a little more than this."""
ARCHIVE_FILES = 10_000_000

_EXPANSION, _ANY_EXPANSION = 200, 2**28


def most_unpacked(stored: int) -> int:
    """Real data shrinks to a twentieth at best, and a file made to fill the memory far more."""
    return max(_EXPANSION * stored, _ANY_EXPANSION)


def require_within(amount: int, limit: int, unit: str, what: object) -> None:
    if amount > limit:
        raise InputError(f"{what} has more than the limit of {limit:,} {unit}.")
