"""Tables, plots and HTML reports of finished runs."""

from cvljax.report._diagnosis import plot_diagnosis, print_diagnosis
from cvljax.report._page import Section, write_report
from cvljax.report._summary import summarize
from cvljax.report._text import print_summary

__all__ = [
    "Section",
    "plot_diagnosis",
    "print_diagnosis",
    "print_summary",
    "summarize",
    "write_report",
]
