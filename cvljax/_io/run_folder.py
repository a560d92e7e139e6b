"""The files of a run, which the trainer writes and the reports read."""

import base64
import contextlib
import dataclasses
import io
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cvljax._io.errors import InputError
from cvljax._io.storage import locked, sync, write_text

FORMAT = 1


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity; such a figure is written as null."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, value: dict[str, Any]) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path, required: tuple[str, ...] = ()) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict) or not isinstance(value.get("format"), int):
        raise InputError(f"{path} was not written by cvljax: it has no format number.")
    if value["format"] > FORMAT:
        raise InputError(
            f"{path} has format {value['format']}, and this cvljax reads up to {FORMAT}. "
            "Upgrade cvljax."
        )
    if missing := [key for key in required if key not in value]:
        raise InputError(f"{path} is damaged: it lacks {', '.join(missing)}.")
    return value


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def _log(self) -> Path:
        return self.path / "metrics.jsonl"

    def lock(self) -> contextlib.AbstractContextManager[None]:
        refusal = f"Another process is training in {self.path}. Stop it, or use another --out."
        return locked(self.path / ".lock", refusal)

    def has(self, name: str) -> bool:
        return (self.path / f"{name}.json").is_file()

    def write(self, name: str, value: dict[str, Any]) -> None:
        value = value if name == "config" else _strict(value)
        write_json(self.path / f"{name}.json", {"format": FORMAT, **value})

    def config(self) -> dict[str, Any]:
        if not self.has("config"):
            raise InputError(f"{self.path} is not a run folder: it has no config.json.")
        keys = ("task", "class", "method", "seed", "steps", "settings", "data")
        return read_json(self.path / "config.json", keys)

    def result(self) -> dict[str, Any]:
        return read_json(self.path / "result.json", ("task", "method", "seed", "steps", "metrics"))

    def forget_result(self) -> None:
        (self.path / "result.json").unlink(missing_ok=True)

    def info(self) -> dict[str, Any]:
        return dict(read_json(self.path / "data.json", ("info",))["info"])

    def audit(self) -> dict[str, Any] | None:
        if not self.has("audit"):
            return None
        stored = read_json(self.path / "audit.json", ("findings", "groups"))
        return {name: value for name, value in stored.items() if name != "format"}

    def write_pictures(self, pictures: Mapping[str, Any]) -> None:
        """Store arrays of pixels as PNG, by title."""
        from PIL import Image

        encoded = {}
        for title, pixels in pictures.items():
            Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
            encoded[title] = base64.b64encode(png.getvalue()).decode()
        if encoded:
            self.write("pictures", {"png": encoded})

    def pictures(self) -> dict[str, str]:
        """Each picture's PNG file in Base64, by title."""
        path = self.path / "pictures.json"
        return dict(read_json(path, ("png",))["png"]) if path.is_file() else {}

    def log(self, row: dict[str, Any]) -> None:
        with self._log.open("a", encoding="utf-8", newline="\n") as file:
            file.write(json.dumps(_strict(row)) + "\n")

    def sync_log(self) -> None:
        sync(self._log)

    def rows(self, limit: int | None = None) -> list[dict[str, Any]]:
        lines = self._log.read_bytes().splitlines() if self._log.exists() else []
        rows = []
        for number, line in enumerate([line for line in lines if line.strip()][:limit], 1):
            try:
                rows.append(json.loads(line))
            except ValueError as error:
                raise InputError(f"{self._log}, row {number}: not valid JSON: {error}.") from None
        return rows

    def keep_rows(self, count: int) -> list[dict[str, Any]]:
        """Drop the rows logged after the checkpoint, which the resumed run will log again."""
        kept = self.rows(count)
        write_text(self._log, "".join(json.dumps(row) + "\n" for row in kept))
        return kept
