"""Sparse mappings onto the probability simplex, and their losses."""

from cvljax.simplex._entmax import entmax
from cvljax.simplex._losses import entmax_loss, sparsemax_loss
from cvljax.simplex._sparsemax import sparsemax

__all__ = ["entmax", "entmax_loss", "sparsemax", "sparsemax_loss"]
