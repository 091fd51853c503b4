"""What vLLM's CPU build lacks for data and expert parallelism.

Its communicator cannot exchange ranks' tokens, and its kernel for experts ignores which of them a
worker holds, so it reads past their weights.
"""

from typing import Any

import torch
from torch import Tensor, distributed
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

_vllms_apply = CPUUnquantizedExperts.apply


def install() -> None:
    CpuCommunicator.all_gatherv = _all_gather
    CpuCommunicator.reduce_scatterv = _reduce_scatter
    CPUUnquantizedExperts.apply = _apply_own_experts


def _all_gather(group: Any, rows: Tensor | list[Tensor], dim: int, sizes: list[int]) -> Any:
    """Every rank's rows, in rank order. Gloo gathers only equal sizes, so this all-reduces a
    zero-padded tensor instead."""
    if isinstance(rows, list):
        return [_all_gather(group, tensor, dim, sizes) for tensor in rows]
    assert dim == 0
    gathered = rows.new_zeros(sum(sizes), *rows.shape[1:])
    gathered.split(sizes)[group.rank_in_group].copy_(rows)
    distributed.all_reduce(gathered, group=group.device_group)
    return gathered


def _reduce_scatter(group: Any, rows: Tensor, dim: int, sizes: list[int]) -> Tensor:
    """This rank's rows of the sum."""
    total = rows.clone(memory_format=torch.contiguous_format)
    distributed.all_reduce(total, group=group.device_group)
    own: Tensor = total.split(sizes, dim)[group.rank_in_group]
    return own


def _apply_own_experts(experts: Any, **arguments: Any) -> None:
    """Runs only this worker's experts: any other is replaced by expert 0, with weight zero."""
    if (expert_map := arguments["expert_map"]) is not None:
        own_ids = expert_map[arguments["topk_ids"]]  # -1 for another worker's expert
        arguments["topk_weights"] = arguments["topk_weights"] * (own_ids >= 0)
        arguments["topk_ids"] = own_ids.clamp(min=0).to(arguments["topk_ids"].dtype)
    _vllms_apply(experts, **arguments)
