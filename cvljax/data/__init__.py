"""Fetching and converting data sets. The readers, one per file format, are private."""

from cvljax.data._fetch.download import download
from cvljax.data._files import File as File
from cvljax.data._files import find_files as find_files
from cvljax.data._padded import Padded as Padded
from cvljax.data._padded import choose_widths as choose_widths
from cvljax.data._prepare import prepare
from cvljax.data._reading import GENERATED as GENERATED
from cvljax.data._reading import Reading as Reading
from cvljax.data._reading import Selection as Selection
from cvljax.data._reading import open_data as open_data
from cvljax.data._seen import Seen as Seen
from cvljax.data._table import plain_name as plain_name

__all__ = ["download", "prepare"]
