"""A model's files, from the Hugging Face Hub or from a folder."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cvljax._io.errors import InputError

CONFIG, WEIGHTS = "config.json", "model.safetensors"
REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
}


def fetch(name: str, file: str, revision: str | None) -> Path:
    """One file of a model on the Hub. A failure is an OSError that names its kind."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        # Asking the hub first would stall a machine that is offline but has the file.
        if isinstance(cached := try_to_load_from_cache(name, file, revision=revision), str):
            return Path(cached)
        return Path(hf_hub_download(name, file, revision=revision))
    except Exception as error:  # The hub's client raises its HTTP library's own types.
        raise OSError(type(error).__name__) from None


def locate(model: str | os.PathLike[str], files: Sequence[str], revision: str | None) -> Path:
    """The folder that holds all these files of `model`, which is a folder or a name on the Hub."""
    name, listed = os.fspath(model), ", ".join(files)
    folder = Path(name).expanduser()
    is_name = isinstance(model, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)
    if folder.exists() or not is_name:
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder. A model is a folder with {listed}.")
        if revision is not None:
            raise InputError(f"{folder} is a folder, which has no revision {revision}.")
        if missing := [file for file in files if not (folder / file).is_file()]:
            raise InputError(f"{folder} lacks {', '.join(missing)}. This model needs {listed}.")
        return folder
    revision = revision or REVISIONS.get(name)
    for file in files:
        try:
            folder = fetch(name, file, revision).parent
        except OSError as error:
            raise InputError(
                f"{name} is not a folder, and its {file} could not be fetched from the Hugging "
                f"Face Hub: {error}. Offline, bring {listed} from "
                f"https://huggingface.co/{name}/tree/{revision or 'main'} in one folder."
            ) from None
        # The Hub's cache names a folder for its commit, so the other files come from the same.
        revision = folder.name
    return folder


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is not readable JSON: {error}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object.")
    return content
