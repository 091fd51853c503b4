"""Linear layers. vLLM packs each weight once, as [inputs, outputs], and keeps what it gets."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

USUAL_ROWS = 32  # the batch size that oneDNN lays a weight out for


def pack(weight: Tensor, primitive_cache_size: int = 128) -> Tensor:
    """With a few rows, oneDNN on a packed weight takes about half the time of torch's default."""
    if weight.dtype == torch.float32 and "AVX" in torch.backends.cpu.get_cpu_capability():
        packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.T.detach(), USUAL_ROWS)
        return packed
    return weight.T.detach()


def multiply(dnnl_handler: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    if dnnl_handler.is_mkldnn:
        linear = torch.ops.mkldnn._linear_pointwise.default  # choosing the overload would cost 5%
        product: Tensor = linear(x, dnnl_handler, bias, "none", [], "")
        return product
    return functional.linear(x, dnnl_handler, bias)


@dataclass(frozen=True)
class Int8Weight:
    values: Tensor  # [inputs, outputs]
    scales: Tensor  # one, or one for each output
    n: int  # the number of outputs, by vLLM's name


def pack_int8(
    weight: Tensor,
    weight_scales: Tensor,
    output_type: torch.dtype,
    dynamic_quant: bool,
    use_azp: bool,
    primitive_cache_size: int = 128,
) -> Int8Weight:
    return Int8Weight(weight.detach(), weight_scales.detach().flatten().float(), weight.shape[1])


def quantize_int8(
    input: Tensor, scale: Tensor | None = None, azp: Tensor | None = None, symmetric: bool = True
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The values, scales and zero points of activations. Without `scale`, each row has its own."""
    rows, tiny = input.flatten(0, -2).float(), torch.finfo(torch.float32).tiny
    if scale is None and symmetric:
        scale = (rows.abs().amax(-1, keepdim=True) / 127).clamp(min=tiny)
    elif scale is None:
        least, most = rows.amin(-1, keepdim=True).clamp(max=0), rows.amax(-1, keepdim=True)
        scale = ((most.clamp(min=0) - least) / 255).clamp(min=tiny)
        azp = (-128 - least / scale).round().int()
    steps = (rows / scale).round() + (0 if azp is None else azp)
    return steps.clamp(-128, 127).to(torch.int8), scale, azp


def multiply_int8(
    dnnl_handler: Int8Weight,
    x: Tensor,
    output: Tensor,
    input_scale: Tensor,
    input_zp: Tensor | None,
    input_zp_adj: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """In float32: without VNNI, a CPU's integer kernels saturate their partial sums."""
    steps = x.float() if input_zp is None else x.float() - input_zp
    product = steps @ dnnl_handler.values.float() * input_scale * dnnl_handler.scales
    return output.copy_(product if bias is None else product + bias)
