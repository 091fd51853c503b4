"""A mixture of experts, and the exchange of tokens that data parallelism needs for it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from chiasm.decoder.plugin.cpu.refusals import Unsupported

GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def check(self: Any, layer: Any) -> None:
    """vLLM would pack the weights here. `apply` takes them as they were loaded."""
    config = self.moe_config
    if config.activation.value not in GATES:
        raise Unsupported(f"experts with the activation {config.activation.value}")
    if config.has_bias:
        raise Unsupported("experts with biases")
    if config.swiglu_limit is not None:
        raise Unsupported("experts with a clamped activation")


def apply(
    self: Any,
    output: Tensor,
    hidden_states: Tensor,
    w1: Tensor,  # [experts, gate and up, hidden]
    w2: Tensor,  # [experts, hidden, intermediate]
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: Any,
    global_num_experts: int,
    expert_map: Tensor | None,
    a1q_scale: Tensor | None,
    a2_scale: Tensor | None,
    workspace13: Tensor,
    workspace2: Tensor,
    expert_tokens_meta: Any,
    apply_router_weight_on_input: bool,
) -> None:
    """Sums what this worker's experts give. `expert_map` has -1 for another worker's."""
    own_ids = topk_ids if expert_map is None else expert_map[topk_ids].where(topk_ids >= 0, -1)
    total = torch.zeros(output.shape, dtype=torch.float32)
    for expert in own_ids[own_ids >= 0].unique().tolist():
        tokens, ranks = (own_ids == expert).nonzero(as_tuple=True)
        gate, up = functional.linear(hidden_states[tokens], w1[expert]).chunk(2, -1)
        result = functional.linear(GATES[activation.value](gate) * up, w2[expert]).float()
        if not apply_router_weight_on_input:
            result *= topk_weights[tokens, ranks, None]
        total.index_add_(0, tokens, result)
    output.copy_(total)


def all_gather(
    self: Any, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
) -> Any:
    """Every rank's rows, in rank order. Gloo gathers only equal sizes, so this all-reduces a
    zero-padded tensor instead."""
    if isinstance(input_, list):
        return [all_gather(self, tensor, dim, sizes) for tensor in input_]
    sizes = sizes or [input_.shape[dim]] * self.world_size
    shape = list(input_.shape)
    shape[dim] = sum(sizes)
    gathered = input_.new_zeros(shape)
    gathered.split(sizes, dim)[self.rank_in_group].copy_(input_)
    distributed.all_reduce(gathered, group=self.device_group)
    return gathered


def reduce_scatter(
    self: Any, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
) -> Tensor:
    """This rank's rows of the sum."""
    total = input_.clone(memory_format=torch.contiguous_format)
    distributed.all_reduce(total, group=self.device_group)
    own: Tensor = total.split(sizes or total.shape[dim] // self.world_size, dim)[self.rank_in_group]
    return own
