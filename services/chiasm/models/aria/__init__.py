"""Aria: a SigLIP tower, a projector of learned queries, and a MoE decoder."""

from chiasm.models.aria.family import load
from chiasm.models.aria.tiny import tiny_aria

__all__ = ["load", "tiny_aria"]
