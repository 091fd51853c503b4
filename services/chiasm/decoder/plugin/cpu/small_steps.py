"""Norms and rotations for steps of a few tokens, in NumPy. There a call costs more than its
arithmetic, and vLLM's plain forms make dozens of torch's, each several times as dear."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

MAX_TOKENS = 128  # with more, torch's threads win
SIGNS = np.array([[-1], [1]], np.float32)

_plain_norm, _plain_rotation = RMSNorm.forward_native, RotaryEmbedding.forward_native


def rms_norm(self: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    weight = self.weight.data
    is_usual = self.pass_weight and self.pass_weight_add and not self.variance_size_override
    if not (is_usual and _is_small(x) and weight.dtype == x.dtype):
        return _plain_norm(self, x, residual)
    total = x.numpy() if residual is None else x.numpy() + residual.numpy()
    scale = (np.vecdot(total, total) / total.shape[-1] + self.variance_epsilon) ** -0.5
    normed = torch.from_numpy(total * scale[..., None] * weight.numpy())
    return normed if residual is None else (normed, torch.from_numpy(total))


def rotate(self: Any, positions: Tensor, query: Tensor, key: Tensor | None = None) -> Any:
    is_usual = self.is_neox_style and self.rotary_dim == self.head_size
    if key is None or not (is_usual and _is_small(query) and positions.shape == query.shape[:1]):
        return _plain_rotation(self, positions, query, key)
    half = self.head_size // 2
    table = self._match_cos_sin_cache_dtype(query).numpy()[positions.numpy(), None, None]
    cos, sin = table[..., :half], table[..., half:] * SIGNS

    def turned(x: Tensor) -> Tensor:
        halves = x.numpy().reshape(len(table), -1, 2, half)  # [tokens, heads, 2, half]
        return torch.from_numpy((halves * cos + halves[:, :, ::-1] * sin).reshape(x.shape))

    return turned(query), turned(key)


def _is_small(x: Tensor) -> bool:
    return x.dtype == torch.float32 and 0 < x.shape[0] <= MAX_TOKENS
