"""Plots of sparse distributions, and tables and HTML reports of finished runs."""

from cvljax.report._diagnosis import plot_diagnosis, print_diagnosis
from cvljax.report._page import Section, write_report
from cvljax.report._sparse_plots import plot_alignment, plot_simplex, plot_support
from cvljax.report._summary import summarize
from cvljax.report._text import print_summary
from cvljax.report._trees import plot_trees

__all__ = [
    "Section",
    "plot_alignment",
    "plot_diagnosis",
    "plot_simplex",
    "plot_support",
    "plot_trees",
    "print_diagnosis",
    "print_summary",
    "summarize",
    "write_report",
]
