"""Sets of discrete outcomes, and the oracles that solvers need from them."""

from cvljax.structures._bits import BitVector
from cvljax.structures._categorical import Categorical
from cvljax.structures._from_map import from_map
from cvljax.structures._from_parts import from_parts
from cvljax.structures._matchings.matching import Matching
from cvljax.structures._programs.alignment import MonotoneAlignment
from cvljax.structures._programs.constituency import Constituency
from cvljax.structures._programs.from_program import from_program
from cvljax.structures._programs.recursion import Recursion
from cvljax.structures._programs.segmentation import Segmentation
from cvljax.structures._sequence import Sequence
from cvljax.structures._structure import Structure
from cvljax.structures._trees.spanning import SpanningTree
from cvljax.structures._trees.tree import DependencyTree

__all__ = [
    "BitVector",
    "Categorical",
    "Constituency",
    "DependencyTree",
    "Matching",
    "MonotoneAlignment",
    "Recursion",
    "Segmentation",
    "Sequence",
    "SpanningTree",
    "Structure",
    "from_map",
    "from_parts",
    "from_program",
]
