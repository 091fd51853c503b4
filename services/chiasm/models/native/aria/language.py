from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from chiasm.models.native.aria.architecture import LANGUAGE

EXPERTS = {"experts.fc1.weight": "input_linear", "experts.fc2.weight": "output_linear"}
RENAMED = {
    "router.weight": "block_sparse_moe.router.layer.weight",
    "shared_experts.down_proj.weight": "shared_mlp.output_linear.weight",
}
SHARED_HALVES = ("shared_experts.gate_proj.weight", "shared_experts.up_proj.weight")


def convert(
    weights: Iterable[tuple[str, Tensor]], config: Mapping[str, Any]
) -> Iterator[tuple[str, Tensor]]:
    """The language model's weights, in GraniteMoeShared's names and layout."""
    halves: dict[str, dict[str, Tensor]] = {}  # by layer; the two may lie in different shards
    for name, tensor in weights:
        if not name.startswith(LANGUAGE):
            continue
        layer, _, part = name.removeprefix(LANGUAGE).partition(".mlp.")
        if part in EXPERTS:  # published with the input dimension first
            yield f"{layer}.block_sparse_moe.{EXPERTS[part]}.weight", tensor.transpose(1, 2)
        elif part in SHARED_HALVES:
            halves.setdefault(layer, {})[part] = tensor
            if len(halves[layer]) == len(SHARED_HALVES):
                pair = halves.pop(layer)
                stacked = torch.cat([pair[half] for half in SHARED_HALVES])
                yield f"{layer}.shared_mlp.input_linear.weight", stacked
        elif part in RENAMED:
            yield f"{layer}.{RENAMED[part]}", tensor
        else:
            yield name.removeprefix(LANGUAGE), tensor
