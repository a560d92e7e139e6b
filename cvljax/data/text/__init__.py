"""Sentences, their trees, and word vectors."""
