"""Scripts that measure what the docs report. Run them as `python -m experiments.NAME`."""
