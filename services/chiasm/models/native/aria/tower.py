from collections.abc import Sequence

import torch
from torch import Tensor

from chiasm.models.checkpoint.shapes import SiglipConfig
from chiasm.models.native.aria.architecture import PROJECTOR, TOWER
from chiasm.models.native.layers.attention import Kernel, Segments
from chiasm.models.native.layers.blocks import Weights
from chiasm.models.native.layers.linear import linear_layer
from chiasm.models.native.layers.siglip import Siglip
from chiasm.models.native.layers.steps import PLAIN, Steps
from chiasm.wire.types import UnitShape

EPS = 1e-5


class Tower:
    def __init__(
        self, config: SiglipConfig, weights: Weights, kernel: Kernel, steps: Steps = PLAIN
    ) -> None:
        self._siglip = Siglip(config, weights, TOWER, kernel, steps)
        self._kernel = kernel
        self._heads = (config.num_heads, -1)
        attention = f"{PROJECTOR}.cross_attn"
        # Queries, keys and values each pass a layer of their own, then the attention's.
        outer = [weights.linear(f"{attention}.{name}_proj") for name in "qkv"]
        inner = map(
            linear_layer,
            weights.tensor(f"{attention}.multihead_attn.in_proj_weight").chunk(3),
            weights.tensor(f"{attention}.multihead_attn.in_proj_bias").chunk(3),
        )
        (query_outer, query_inner), self._key, self._value = zip(outer, inner, strict=True)
        query_norm = weights.layer_norm(f"{attention}.layer_norm", EPS)
        self._queries = query_inner(query_outer(query_norm(weights.tensor(f"{PROJECTOR}.query"))))
        self._patch_norm = weights.layer_norm(f"{attention}.layer_norm_kv", EPS)
        self._attention_out = weights.linear(f"{attention}.multihead_attn.out_proj")
        self._mix = weights.linear(f"{attention}.linear")
        self._norm = weights.layer_norm(f"{PROJECTOR}.layer_norm", EPS)
        self._up = weights.linear(f"{PROJECTOR}.feed_forward.linear_in")
        self._down = weights.linear(f"{PROJECTOR}.feed_forward.linear_out")

    def __call__(self, patches: Tensor, units: Sequence[UnitShape]) -> Tensor:
        rows = Segments.of([unit.num_rows for unit in units], patches.device)
        x, segments = self._siglip(patches, units)  # before the tower's last norm, as trained
        x = self._patch_norm(x)
        query = torch.cat([self._queries[:count] for count in rows.lengths])
        key, value = (inner(outer(x)) for outer, inner in (self._key, self._value))
        query, key, value = (tensor.unflatten(1, self._heads) for tensor in (query, key, value))
        x = self._kernel(query, key, value, rows, segments).flatten(1)
        x = self._norm(self._mix(self._attention_out(x)))
        return self._down(self._up.then_gelu(x))
