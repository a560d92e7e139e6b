"""Fetching and converting data sets. The readers, one per file format, are private."""

from cvljax.data._fetch.download import download
from cvljax.data._prepare import prepare

__all__ = ["download", "prepare"]
