"""Fetching and converting data sets. The readers, one per file format, are private."""

from cvljax.data._fetch.download import download
from cvljax.data._padded import Padded as Padded
from cvljax.data._padded import choose_widths as choose_widths
from cvljax.data._prepare import prepare
from cvljax.data._reading import Selection as Selection

__all__ = ["download", "prepare"]
