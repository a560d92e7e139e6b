"""The built-in tasks. Each joins settings, data, a model, a loss and metrics."""

import types
from collections.abc import Mapping

from cvljax.tasks._semisup_vae import SemisupVAE
from cvljax.tasks._vqa import VQA
from cvljax.train import Task

TASKS: Mapping[str, type[Task]] = types.MappingProxyType({t.name: t for t in (VQA, SemisupVAE)})
"""The tasks by their names on the command line."""

__all__ = ["TASKS", "VQA", "SemisupVAE"]
