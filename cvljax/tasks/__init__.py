"""The built-in tasks. Each joins settings, data, a model, a loss and metrics."""

import types
from collections.abc import Mapping

from cvljax.tasks.eqa._task import EQA
from cvljax.tasks.image._task import ImageClassification
from cvljax.tasks.latent._bit_vae import BitVectorVAE
from cvljax.tasks.latent._semisup_vae import SemisupVAE
from cvljax.tasks.latent._signal_game import SignalGame
from cvljax.tasks.text._attention_nli import AttentionNLI
from cvljax.tasks.text._parse import Parse
from cvljax.tasks.text._sentiment import Sentiment
from cvljax.tasks.text._tree_dictionary import TreeDictionary
from cvljax.tasks.text._tree_nli import TreeNLI
from cvljax.tasks.text._tree_sentiment import TreeSentiment
from cvljax.tasks.vqa._split import split_by_priors
from cvljax.tasks.vqa._task import VQA
from cvljax.train import Task

_ALL = (
    *(VQA, Sentiment, ImageClassification, EQA),
    *(SignalGame, SemisupVAE, BitVectorVAE),
    *(TreeSentiment, TreeNLI, TreeDictionary, Parse, AttentionNLI),
)

TASKS: Mapping[str, type[Task]] = types.MappingProxyType({task.name: task for task in _ALL})
"""The tasks by their names on the command line."""

__all__ = [
    "EQA",
    "TASKS",
    "VQA",
    "AttentionNLI",
    "BitVectorVAE",
    "ImageClassification",
    "Parse",
    "SemisupVAE",
    "Sentiment",
    "SignalGame",
    "TreeDictionary",
    "TreeNLI",
    "TreeSentiment",
    "split_by_priors",
]
