"""MoonViT and its projector. For a still image, Kimi-VL's and Kimi-K2.5's are one function."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from chiasm.models.native.kimi.architecture import ENCODER, PATCH_EMBED, MoonVitConfig
from chiasm.models.native.layers.attention import Kernel, Segments
from chiasm.models.native.layers.blocks import Block, Weights, merge_squares
from chiasm.models.native.layers.steps import PLAIN, Rotary, Steps
from chiasm.wire.types import UnitShape

EPS = 1e-5
WAVELENGTH_BASE = 10000


class Tower:
    def __init__(
        self, config: MoonVitConfig, weights: Weights, kernel: Kernel, steps: Steps = PLAIN
    ) -> None:
        self._config = config
        self._embed = weights.linear(f"{PATCH_EMBED}.proj")
        # [rows, columns, width], in float32 because it is resampled
        self._table = weights.tensor(f"{PATCH_EMBED}.pos_emb.weight").float()
        self._blocks = [
            Block(
                attention_norm=weights.layer_norm(f"{block}.norm0", EPS),
                qkv=weights.linear(f"{block}.wqkv"),
                out=weights.linear(f"{block}.wo"),
                mlp_norm=weights.layer_norm(f"{block}.norm1", EPS),
                up=weights.linear(f"{block}.mlp.fc0"),
                down=weights.linear(f"{block}.mlp.fc1"),
                num_heads=config.num_heads,
                kernel=kernel,
                steps=steps,
            )
            for block in (f"{ENCODER}.blocks.{index}" for index in range(config.num_layers))
        ]
        self._final_norm = weights.layer_norm(f"{ENCODER}.final_layernorm", EPS)
        norm, first, second = config.projector
        self._projector_norm = weights.layer_norm(norm, config.projector_eps)
        self._first, self._second = weights.linear(first), weights.linear(second)

    def __call__(self, patches: Tensor, units: Sequence[UnitShape]) -> Tensor:
        patch = self._config.patch_size
        grids = [(unit.frames, unit.height // patch, unit.width // patch) for unit in units]
        segments = Segments.of([unit.num_patches(patch) for unit in units], patches.device)
        x = self._embed(patches)
        for unit, grid in zip(x.split(segments.lengths), grids, strict=True):
            unit += self._positions(*grid).to(x.dtype)
        angles = torch.cat([self._rotary_angles(*grid) for grid in grids])
        rotary = Rotary(angles.cos(), angles.sin(), interleaved=True)
        for block in self._blocks:
            x = block(x, segments, rotary)
        merged = [
            merge_squares(
                self._projector_norm(unit.unflatten(0, grid).mean(0)), self._config.merge_side
            )
            for unit, grid in zip(self._final_norm(x).split(segments.lengths), grids, strict=True)
        ]
        return self._second(functional.gelu(self._first(torch.cat(merged))))

    def _positions(self, frames: int, rows: int, columns: int) -> Tensor:
        """[patches, width]: the table resampled to the grid, and in a video each frame's time."""
        space = _bicubic(self._table, rows, columns).flatten(0, 1)
        if frames == 1:
            return space
        angles = self._angles(frames, self._config.width // 2)
        return (space + torch.cat([angles.sin(), angles.cos()], 1)[:, None]).flatten(0, 1)

    def _rotary_angles(self, frames: int, rows: int, columns: int) -> Tensor:
        """[patches, head size / 2]: even pairs turn by column, and odd pairs by row."""
        count = self._config.width // self._config.num_heads // 4
        by_column, by_row = self._angles(columns, count)[None], self._angles(rows, count)[:, None]
        angles = torch.stack(torch.broadcast_tensors(by_column, by_row), -1).view(-1, 2 * count)
        return angles.repeat(frames, 1)

    def _angles(self, length: int, count: int) -> Tensor:
        """[length, count]: each position at `count` falling frequencies."""
        device = self._table.device
        frequencies = 1 / WAVELENGTH_BASE ** (torch.arange(count, device=device) / count)
        return torch.outer(torch.arange(length, device=device).float(), frequencies)


def _bicubic(table: Tensor, rows: int, columns: int) -> Tensor:
    """Resamples [rows, columns, width] by a matrix product along each axis. On a GPU,
    `interpolate` goes through the channels one by one, and takes longer than a small image's
    blocks. Here it only gives the weights, as what it makes of an identity matrix."""

    def weights(old: int, new: int) -> Tensor:
        identity = torch.eye(old, device=table.device)[None, None]
        return functional.interpolate(identity, (new, old), mode="bicubic")[0, 0]

    old_rows, old_columns, width = table.shape
    taller = (weights(old_rows, rows) @ table.flatten(1)).view(rows, old_columns, width)
    return weights(old_columns, columns) @ taller
