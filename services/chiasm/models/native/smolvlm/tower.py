from collections.abc import Sequence

from torch import Tensor

from chiasm.models.native.layers.attention import Kernel
from chiasm.models.native.layers.blocks import Weights, merge_squares
from chiasm.models.native.layers.siglip import Siglip
from chiasm.models.native.layers.steps import PLAIN, Steps
from chiasm.models.native.smolvlm.architecture import PROJECTOR, TOWER, TowerConfig
from chiasm.wire.types import UnitShape


class Tower:
    def __init__(
        self, config: TowerConfig, weights: Weights, kernel: Kernel, steps: Steps = PLAIN
    ) -> None:
        self._config = config
        self._siglip = Siglip(config.siglip, weights, TOWER, kernel, steps)
        self._norm = weights.layer_norm(f"{TOWER}.post_layernorm", config.siglip.eps)
        self._project = weights.linear(PROJECTOR)

    def __call__(self, patches: Tensor, units: Sequence[UnitShape]) -> Tensor:
        x, _ = self._siglip(patches, units)
        # All tiles are equal squares, so they merge as one tall grid.
        grid = self._norm(x).unflatten(0, (-1, self._config.siglip.side))
        return self._project(merge_squares(grid, self._config.merge_side))
