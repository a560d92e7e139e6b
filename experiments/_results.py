"""Where results go, and the machine that they were measured on."""

import json
import os
import platform
import re
from pathlib import Path
from typing import Any

import jax

RESULTS = Path(__file__).parent / "results"


def machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    model, clock = (re.search(rf"{key}\s*: (.*)", text) for key in ("model name", "cpu MHz"))
    return {
        "processor": model[1] if model else platform.processor(),
        "megahertz": clock and round(float(clock[1])),
        "cores": len(os.sched_getaffinity(0))
        if hasattr(os, "sched_getaffinity")
        else os.cpu_count(),
        "device": jax.devices()[0].device_kind,
        "python": platform.python_version(),
        "jax": jax.__version__,
    }


def save(name: str, result: dict[str, Any]) -> None:
    """A benchmark's figures on an accelerator get a file of their own."""
    device = jax.default_backend()
    path = RESULTS / f"{name}{'' if device == 'cpu' else f'-{device}'}.json"
    path.write_text(json.dumps({"machine": machine(), **result}, indent=1) + "\n")
    print(f"Wrote {path}")
