"""Pretrained Transformers, from the files that `transformers` writes."""
