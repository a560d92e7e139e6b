"""A file of a model's answers, which only grows, so that no stop loses one."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cvljax._io.errors import InputError

_HEADER = b'{"format": 1, "holds": "answers of a model to a cvljax audit"}'


class Journal:
    """The saved answers of the model of this name.

    A finished audit's answers serve only the same `version` of the model. An unfinished one's serve
    any, since a function that failed is mended before it goes on. With `fresh`, none serves.
    """

    def __init__(self, path: Path, model: str = "", version: str = "", fresh: bool = False) -> None:
        self.path, self._model, self._version = path, model, version
        self.answers: dict[str, Any] = {}
        header, *lines = (path.read_bytes() if path.exists() else b"").splitlines() or [b""]
        if header not in (b"", _HEADER) or (lines and not header):
            raise InputError(f"{path} is not a file of saved answers. Name another.")
        if not header:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_HEADER)
        for line in lines:
            # A kill may have cut a line short.
            with contextlib.suppress(ValueError):
                self._read(json.loads(line))
        if fresh:
            self._append(finished=None)

    def _read(self, entry: dict[str, Any]) -> None:
        if entry["model"] == self._model:
            self.answers |= entry.get("answers", {})
            if entry.get("finished", self._version) != self._version:
                self.answers.clear()

    def _append(self, **entry: Any) -> None:
        self._read(entry := {"model": self._model, **entry})
        with self.path.open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps(entry))

    def add(self, answers: Mapping[str, Any]) -> None:
        self._append(answers=answers)

    def finish(self) -> None:
        self._append(finished=self._version)
