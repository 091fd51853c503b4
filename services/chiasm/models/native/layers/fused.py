"""A block's elementwise steps for a GPU, each in one pass over memory.

Each program takes one patch, and no kernel is told how many there are, so an image of a new size
compiles nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm.models.native.layers.linear import Linear
from chiasm.models.native.layers.steps import LayerNorm, Rotary, Steps


@triton.jit
def rotate_kernel(
    values: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    row_stride: tl.constexpr,
    num_heads: tl.constexpr,  # the queries' and the keys' together
    num_pairs: tl.constexpr,  # in a head
    interleaved: tl.constexpr,
    block: tl.constexpr,
) -> None:
    patch, index = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    row, pair = values + patch * row_stride, index % num_pairs
    inside = index < num_heads * num_pairs
    cos = tl.load(cosines + patch * num_pairs + pair)
    sin = tl.load(sines + patch * num_pairs + pair)
    if interleaved:  # read as one run and split in registers, since a stride of 2 reads slowly
        run = tl.arange(0, 2 * block)
        in_run = run < 2 * num_heads * num_pairs
        first, second = tl.split(tl.load(row + run, in_run).to(tl.float32).reshape(block, 2))
        turned = tl.join(first * cos - second * sin, second * cos + first * sin)
        tl.store(row + run, turned.reshape(2 * block), in_run)
    else:
        firsts = row + index // num_pairs * 2 * num_pairs + pair
        first = tl.load(firsts, inside).to(tl.float32)
        second = tl.load(firsts + num_pairs, inside).to(tl.float32)
        tl.store(firsts, first * cos - second * sin, inside)
        tl.store(firsts + num_pairs, second * cos + first * sin, inside)


@triton.jit
def add_and_norm_kernel(
    values: tl.tensor,
    updates: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    outputs: tl.tensor,
    eps: tl.constexpr,
    width: tl.constexpr,
    adding: tl.constexpr,
    block: tl.constexpr,
) -> None:
    columns = tl.arange(0, block)
    places, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    x = tl.load(values + places, inside, 0.0).to(tl.float32)
    if adding:
        total = x + tl.load(updates + places, inside, 0.0).to(tl.float32)
        rounded = total.to(values.dtype.element_ty)  # as the references round it
        tl.store(values + places, rounded, inside)
        x = rounded.to(tl.float32)
    centred = tl.where(inside, x - tl.sum(x) / width, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / width + eps)
    weight = tl.load(weights + columns, inside).to(tl.float32)
    bias = tl.load(biases + columns, inside).to(tl.float32)
    tl.store(outputs + places, normed * weight + bias, inside)


def rotate(query_and_key: Tensor, rotary: Rotary) -> Tensor:
    num_patches, _, heads, head_size = query_and_key.shape
    assert query_and_key[0].is_contiguous()
    rotate_kernel[(num_patches,)](
        query_and_key,
        rotary.cos.contiguous(),
        rotary.sin.contiguous(),
        row_stride=query_and_key.stride(0),
        num_heads=2 * heads,
        num_pairs=head_size // 2,
        interleaved=rotary.interleaved,
        block=triton.next_power_of_2(heads * head_size),
    )
    return query_and_key


def add_and_norm(x: Tensor, update: Tensor | None, norm: LayerNorm) -> Tensor:
    num_patches, width = x.shape
    assert x.is_contiguous()
    output = torch.empty_like(x)
    add_and_norm_kernel[(num_patches,)](
        x,
        x if update is None else update.contiguous(),
        norm.weight,
        norm.bias,
        output,
        eps=norm.eps,
        width=width,
        adding=update is not None,
        block=triton.next_power_of_2(width),
    )
    return output


def linear_gelu(x: Tensor, layer: Linear) -> Tensor:
    """A linear layer and tanh-GELU in one cuBLAS call. On a CPU the same operator applies the erf
    form, so it is not used there."""
    if layer.bias is None or not x.is_cuda:
        return layer.then_gelu(x)
    return torch._addmm_activation(layer.bias, x, layer.weight.T, use_gelu=True)


FUSED = Steps(rotate, add_and_norm, linear_gelu)
