"""Qwen3-VL's tower, which is also Qwen3.5's, and its mergers."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from chiasm.models.native.layers.attention import Kernel, Segments
from chiasm.models.native.layers.blocks import Block, Weights, merge_squares
from chiasm.models.native.layers.linear import linear_layer
from chiasm.models.native.layers.steps import PLAIN, Rotary, Steps
from chiasm.models.native.qwen.architecture import PATCH_FRAMES, TOWER, TowerConfig
from chiasm.wire.types import UnitShape

EPS = 1e-6
WAVELENGTH_BASE = 10000


class Merger:
    """Turns each square of patches into one token."""

    def __init__(self, weights: Weights, name: str) -> None:
        self._norm = weights.layer_norm(f"{name}.norm", EPS)
        self._first = weights.linear(f"{name}.linear_fc1")
        self._second = weights.linear(f"{name}.linear_fc2")

    def __call__(self, squares: Tensor) -> Tensor:
        # The main merger's norm is over one patch, and a deepstack merger's over the whole square.
        normed = self._norm(squares.view(-1, len(self._norm.weight))).view_as(squares)
        return self._second(functional.gelu(self._first(normed)))


class Tower:
    def __init__(
        self, config: TowerConfig, weights: Weights, kernel: Kernel, steps: Steps = PLAIN
    ) -> None:
        self._config = config
        # Frames first, since a patch arrives as its first frame's values and then its second's.
        weight = weights.tensor(f"{TOWER}.patch_embed.proj.weight").transpose(1, 2).flatten(1)
        self._embed = linear_layer(weight, weights.tensor(f"{TOWER}.patch_embed.proj.bias"))
        # [1, width, rows, columns], in float32 because it is resampled
        table = weights.tensor(f"{TOWER}.pos_embed.weight").float()
        self._table = table.view(1, config.table_side, config.table_side, -1).movedim(3, 1)
        self._blocks = [
            Block(
                attention_norm=weights.layer_norm(f"{block}.norm1", EPS),
                qkv=weights.linear(f"{block}.attn.qkv"),
                out=weights.linear(f"{block}.attn.proj"),
                mlp_norm=weights.layer_norm(f"{block}.norm2", EPS),
                up=weights.linear(f"{block}.mlp.linear_fc1"),
                down=weights.linear(f"{block}.mlp.linear_fc2"),
                num_heads=config.num_heads,
                kernel=kernel,
                steps=steps,
            )
            for block in (f"{TOWER}.blocks.{index}" for index in range(config.num_layers))
        ]
        self._merger = Merger(weights, f"{TOWER}.merger")
        self._deepstack_mergers = {
            layer: Merger(weights, f"{TOWER}.deepstack_merger_list.{level}")
            for level, layer in enumerate(config.deepstack_layers)
        }

    def __call__(self, patches: Tensor, units: Sequence[UnitShape]) -> Tensor:
        patch = self._config.patch_size
        grids = [(unit.height // patch, unit.width // patch) for unit in units]
        segments = Segments.of([rows * columns for rows, columns in grids], patches.device)
        own_patches = patches.split([unit.num_patches(patch) for unit in units])
        x = self._embed(torch.cat(list(map(_paired, own_patches, units))))
        for unit, grid in zip(x.split(segments.lengths), grids, strict=True):
            unit += self._positions(*grid).to(x.dtype)
        angles = torch.cat([self._angles(*grid) for grid in grids])
        rotary = Rotary(angles.cos(), angles.sin(), interleaved=False)

        def squares(x: Tensor) -> Tensor:
            pictures = zip(x.split(segments.lengths), grids, strict=True)
            side = self._config.merge_side
            return torch.cat([merge_squares(p.unflatten(0, grid), side) for p, grid in pictures])

        levels = []
        for index, block in enumerate(self._blocks):
            x = block(x, segments, rotary)
            if merger := self._deepstack_mergers.get(index):
                levels.append(merger(squares(x)))
        return torch.cat([self._merger(squares(x)), *levels], 1)

    def _positions(self, rows: int, columns: int) -> Tensor:
        """[patches, width]: the table resampled to the grid."""
        space = functional.interpolate(
            self._table, (rows, columns), mode="bilinear", align_corners=True
        )
        return space[0].flatten(1).T

    def _angles(self, rows: int, columns: int) -> Tensor:
        """[patches, head size / 2]: the row at falling frequencies, and then the column."""
        count, device = self._config.width // self._config.num_heads // 4, self._table.device
        frequencies = 1 / WAVELENGTH_BASE ** (torch.arange(count, device=device) / count)
        by_row = torch.arange(rows, device=device).view(-1, 1, 1) * frequencies
        by_column = torch.arange(columns, device=device).view(1, -1, 1) * frequencies
        return torch.cat(torch.broadcast_tensors(by_row, by_column), -1).flatten(0, 1)


def _paired(patches: Tensor, unit: UnitShape) -> Tensor:
    """Joins each place's patches from two frames. A still image is both frames."""
    frames = patches.unflatten(0, (unit.frames, -1)).expand(PATCH_FRAMES, -1, -1)
    paired: Tensor = frames.transpose(0, 1).flatten(1)
    return paired
