"""Sets of discrete outcomes, and the oracles that solvers need from them."""

from cvljax.structures._categorical import Categorical
from cvljax.structures._structure import Structure

__all__ = ["Categorical", "Structure"]
