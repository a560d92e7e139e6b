"""The `cvljax` command."""

from cvljax.cli._main import main

__all__ = ["main"]
