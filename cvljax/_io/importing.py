"""Finding a user's own code by its name."""

import importlib
import os
import re
import sys
from pathlib import Path
from typing import Any

from cvljax._io.errors import InputError


def import_named(name: str, role: str) -> Any:
    """The attribute that `my_module:attribute` names, or `None` if the module lacks it."""
    module, _, attribute = name.partition(":")
    if not re.fullmatch(r"\w[\w.]*", module) or not attribute:
        raise InputError(f"The {role} must be named as my_module:name, not {name!r}.")
    if (here := os.fspath(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        return getattr(importlib.import_module(module), attribute, None)
    except ModuleNotFoundError as error:
        raise InputError(f"The {role} {name} cannot be imported from {here}: {error}.") from None
