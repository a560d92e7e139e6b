"""The pytest plug-in of `make gpu-check`: it orders the tests, and records each as it ends."""

import faulthandler
import json
import os
import re
import signal
import sys
import tempfile
import threading
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from checks._journal import Row, append
from checks._machine import SHARED, normalized

VARIABLE = "CVLJAX_CHECK_PART"
# What an accelerator is likeliest to change comes first. The readers never use it.
_FIRST = ["solvers", "structures", "simplex", "latent", "counterfactual", "nn", "train", "tasks"]
_LAST = {"data", "report"}
# After one of these, every call to the GPU in that process fails.
_LOST_DEVICE = re.compile(r"CUDA_ERROR_(ILLEGAL_|LAUNCH_FAILED|MISALIGNED)")


def priority(item: pytest.Item) -> tuple[bool | int, ...]:
    """Tests with the same settings stay together, since each change empties JAX's caches."""
    folder = Path(item.nodeid.partition("::")[0]).parent.name
    marks = {mark.name for mark in item.iter_markers()}
    place = _FIRST.index(folder) if folder in _FIRST else len(_FIRST)
    late = bool(marks & {"slow", "installed"})
    return folder in _LAST, late, "wide" in marks, "core" not in marks, "in_step" in marks, place


def judge(reports: list[Any], lacking: list[str]) -> Row:
    """The outcome of a test's set-up, call and tear-down, or of collecting a file."""
    report = next((r for r in reports if r.failed), next((r for r in reports if r.skipped), None))
    if report is None:
        return {"outcome": "passed", **dict(reports[-1].user_properties)}
    if report.failed:
        # A process that the test started may have named the cause in its output.
        text = "\n".join([report.longreprtext, *(content for _, content in report.sections)])
    else:
        text = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
    wanted = [normalized(name) for name in re.findall(r"No module named '?(\w+)", text)]
    wanted += [SHARED] * (report.skipped and "CVLJAX_SHARED" in text)
    if lacks := next((name for name in wanted if name in lacking), None):
        return {"outcome": "lacking", "lacks": lacks}
    # One long log should not swamp the file.
    text = text if len(text) < 20_000 else f"{text[:14_000]}\n[...]\n{text[-6_000:]}"
    return {"outcome": report.outcome, "text": text}


class Recorder:
    def __init__(self, part: dict[str, Any]) -> None:
        self.part, self.journal, self.done = part, Path(part["journal"]), set(part["done"])
        self.uncollected: dict[str, Row] = {}
        self.reports: list[pytest.TestReport] = []
        # The stack of a crash or a hang has to be written without Python's help.
        self.stack, self.stack_path = tempfile.mkstemp(".txt", dir=part["stacks"])
        faulthandler.enable(self.stack)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.uncollected[report.nodeid] = judge([report], self.part["lacking"])
            # pytest keeps the half of a module that it could import, which would hide the cause
            # from the next file that imports it.
            sys.modules.pop(report.nodeid.removesuffix(".py").replace("/", "."), None)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items.sort(key=priority)
        if os.environ.get("PYTEST_XDIST_WORKER", "gw0") == "gw0":
            for name in self.uncollected.keys() - self.done:
                append(self.journal, name=name, **self.uncollected[name])
            names = [*self.uncollected, *(item.nodeid for item in items)]
            if names != self.part["planned"]:
                append(self.journal, plan=self.part["plan"], names=names)
        items[:] = [item for item in items if item.nodeid not in self.done]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self.reports.clear()
        append(self.journal, started=item.nodeid, stack=Path(self.stack_path).name)
        faulthandler.dump_traceback_later(self.part["patience"], file=self.stack, exit=True)
        try:
            result = yield
        finally:
            faulthandler.cancel_dump_traceback_later()
        row = judge(self.reports, self.part["lacking"])
        seconds = round(sum(report.duration for report in self.reports), 2)
        append(self.journal, name=item.nodeid, seconds=seconds, **row)
        if _LOST_DEVICE.search(row.get("text", "")):
            os._exit(1)
        return result


def _end_with_the_caller(pipe: int) -> None:
    """The read returns when the caller dies, even of SIGKILL."""
    os.read(pipe, 1)
    os.killpg(0, signal.SIGKILL)


def pytest_configure(config: pytest.Config) -> None:
    part = json.loads(Path(os.environ[VARIABLE]).read_text())
    is_worker = hasattr(config, "workerinput")
    if not is_worker:
        threading.Thread(target=_end_with_the_caller, args=[part["pipe"]], daemon=True).start()
    if is_worker or not config.getoption("numprocesses", None):
        config.pluginmanager.register(Recorder(part))
