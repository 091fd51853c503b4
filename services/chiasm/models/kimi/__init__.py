"""Kimi-VL and Kimi-K2.5: MoonViT at native resolution, and a DeepSeek-V3 decoder."""

from chiasm.models.kimi.family import load_k25, load_vl
from chiasm.models.kimi.markup import K25_THOUGHT, VL_THOUGHT
from chiasm.models.kimi.tiny import tiny_k25, tiny_k25_int4, tiny_vl

__all__ = [
    "K25_THOUGHT",
    "VL_THOUGHT",
    "load_k25",
    "load_vl",
    "tiny_k25",
    "tiny_k25_int4",
    "tiny_vl",
]
