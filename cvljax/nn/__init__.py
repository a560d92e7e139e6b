"""Flax NNX models."""

from cvljax.nn._resnet import ResNet18
from cvljax.nn._updn import UpDn
from cvljax.nn._vae import SemiSupervisedVAE

__all__ = ["ResNet18", "SemiSupervisedVAE", "UpDn"]
