"""Flax NNX layers and models."""

from cvljax.nn._ban import BAN
from cvljax.nn._experts import Routing, SparseExperts
from cvljax.nn._latent_tree import ArcScorer, LatentTreeEncoder, TreeEncoding
from cvljax.nn._multi_head import SparseMultiHeadAttention
from cvljax.nn._pretrained.block import Encoded
from cvljax.nn._pretrained.text import TextTransformer
from cvljax.nn._pretrained.vision import VisionTransformer
from cvljax.nn._pythia import Pythia
from cvljax.nn._resnet import ResNet18
from cvljax.nn._sparse_attention import sparse_attention
from cvljax.nn._structured_attention import Attended, StructuredAttention
from cvljax.nn._tree_lstm import TreeLSTM, TreeStates
from cvljax.nn._updn import UpDn

__all__ = [
    "BAN",
    "ArcScorer",
    "Attended",
    "Encoded",
    "LatentTreeEncoder",
    "Pythia",
    "ResNet18",
    "Routing",
    "SparseExperts",
    "SparseMultiHeadAttention",
    "StructuredAttention",
    "TextTransformer",
    "TreeEncoding",
    "TreeLSTM",
    "TreeStates",
    "UpDn",
    "VisionTransformer",
    "sparse_attention",
]
