"""A block's elementwise steps, in plain torch. `fused` has quicker ones for a GPU."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from chiasm.models.native.layers.linear import Linear


@dataclass(frozen=True)
class LayerNorm:
    weight: Tensor
    bias: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


@dataclass(frozen=True)
class Rotary:
    """Turns each pair of a head's values by an angle that follows from the patch's place."""

    cos: Tensor  # float32 [patches, head size / 2]
    sin: Tensor
    interleaved: bool  # whether a pair is two neighbours, or one value from each half of the head


def rotate(query_and_key: Tensor, rotary: Rotary) -> Tensor:
    """Applies the rotary embedding to [patches, 2, heads, head size], which it may overwrite."""
    x, cos, sin = query_and_key.float(), rotary.cos[:, None, None], rotary.sin[:, None, None]
    if rotary.interleaved:
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
        turned = torch.view_as_real(pairs * torch.complex(cos, sin)).flatten(-2)
    else:
        first, second = x.chunk(2, -1)
        turned = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
    return turned.to(query_and_key.dtype)


def add_and_norm(x: Tensor, update: Tensor | None, norm: LayerNorm) -> Tensor:
    """Adds any update to `x` in place, and returns the norm of the sum."""
    return norm(x if update is None else x.add_(update))


def linear_gelu(x: Tensor, layer: Linear) -> Tensor:
    return layer.then_gelu(x)


@dataclass(frozen=True)
class Steps:
    rotate: Callable[[Tensor, Rotary], Tensor]
    add_and_norm: Callable[[Tensor, Tensor | None, LayerNorm], Tensor]
    linear_gelu: Callable[[Tensor, Linear], Tensor]


PLAIN = Steps(rotate, add_and_norm, linear_gelu)


def check_step(
    name: str, steps: Steps, head_size: int, device: torch.device, dtype: torch.dtype
) -> float:
    """The largest difference between one of these steps and the plain one."""
    actual, expected = (_outputs(name, s, head_size, device, dtype) for s in (steps, PLAIN))
    return float(((actual - expected).abs() / expected.abs().clamp(min=1)).max())


def _outputs(
    name: str, steps: Steps, head_size: int, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """The step's outputs, and the inputs that it updates or must not touch, for seeded inputs."""
    generator, rows, heads = torch.Generator().manual_seed(0), 7, 3
    width = heads * head_size

    def random(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    x, outputs = random(rows, width), []
    if name == "rotate":
        for interleaved in (True, False):
            qkv = random(rows, 3, heads, head_size)
            angles = random(rows, head_size // 2, dtype=torch.float32)
            rotary = Rotary(angles.cos(), angles.sin(), interleaved)
            outputs += [steps.rotate(qkv[:, :2], rotary), qkv[:, 2]]
    elif name == "add_and_norm":
        norm = LayerNorm(random(width), random(width), 1e-2)
        outputs += [steps.add_and_norm(x, u, norm) for u in (None, random(rows, width) + 1)] + [x]
    else:
        outputs.append(steps.linear_gelu(x, Linear(random(64, width) / width**0.5, random(64))))
    return torch.cat([output.float().flatten() for output in outputs])
