"""The rows of metrics.jsonl as TensorBoard's scalars."""

import contextlib
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any


class Events:
    """A run's event file. It is written afresh at each start, so a resumed run repeats no step."""

    def __init__(self, folder: Path, rows: Iterable[Mapping[str, Any]]) -> None:
        # tensorboardX's own writer has a thread, in which a full disk would go unnoticed.
        from tensorboardX.record_writer import RecordWriter

        folder.mkdir(exist_ok=True)
        for old in folder.glob("events.out.tfevents.*.cvljax"):
            old.unlink()
        # tensorboardX would take a relative path that starts with "s3:" for an address.
        path = folder.absolute() / f"events.out.tfevents.{time.time_ns()}.cvljax"
        self._writer = RecordWriter(str(path))
        self._write(file_version="brain.Event:2")
        for row in rows:
            self.add(row)

    def _write(self, **fields: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()

    def add(self, row: Mapping[str, Any]) -> None:
        values = [
            {"tag": f"{row['split']}/{name}", "simple_value": value}
            for name, value in row.items()
            if name not in ("step", "split", "seconds") and value is not None
        ]
        self._write(step=row["step"], summary={"value": values})

    def close(self) -> None:
        # Each row has been flushed, so a failure here has been reported already.
        with contextlib.suppress(OSError):
            self._writer.close()
