"""Errors, storage, the terminal and the run folder."""
