"""Reads the tower's and the projector's tensors, and no others."""

import torch
from safetensors import safe_open
from torch import Tensor

from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.family import NativeFamily
from chiasm.models.identity import vision_headers


def read_vision_tensors(
    checkpoint: Checkpoint, family: NativeFamily, device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    headers = vision_headers(checkpoint, family)
    tensors = {}
    for shard in {header.shard for _, header in headers.values()}:
        with safe_open(checkpoint.folder / shard, "pt") as file:
            for name, (published, header) in headers.items():
                if header.shard == shard:
                    # A copy, so that nothing keeps the shard mapped.
                    tensors[name] = file.get_tensor(published).to(device, dtype, copy=True)
    return tensors
