"""A run's record of its training examples, by which it knows them in other files."""

import base64
import hashlib
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

# A table with a few rows mended or added is still the run's own.
_KEPT = 0.9


def _digests(texts: Iterable[str]) -> NDArray[np.uint64]:
    each = (hashlib.sha256(text.encode(errors="replace")).digest()[:8] for text in texts)
    return np.frombuffer(b"".join(each), "<u8")


class Seen(NamedTuple):
    stored: str
    """For a run's `info`."""

    @classmethod
    def of(cls, texts: Iterable[str]) -> Self:
        return cls(base64.b64encode(np.unique(_digests(texts)).data).decode())

    def _known(self) -> NDArray[np.uint64]:
        return np.frombuffer(base64.b64decode(self.stored), "<u8")

    def among(self, texts: Iterable[str]) -> int:
        """How many of these were seen."""
        return int(np.isin(_digests(texts), self._known()).sum())

    def is_within(self, texts: Iterable[str]) -> bool:
        """Whether nearly all that was seen is among these."""
        return bool(np.isin(self._known(), _digests(texts)).mean() >= _KEPT)
