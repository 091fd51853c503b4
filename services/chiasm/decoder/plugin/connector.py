"""vLLM's encoder-cache connector: how staged embeddings reach the workers.

vLLM makes one in the scheduler, which lists each step's loads, and one in each worker, which does
them. What is staged, and when, is decided in `scheduler.py`.

If the first pipeline stage spans several nodes, its first worker broadcasts each embedding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorBase, ECConnectorMetadata
from vllm.utils.torch_utils import async_tensor_h2d

from chiasm.decoder.plugin.window import Claim
from chiasm.decoder.staging.shared_memory import map_shared
from chiasm.decoder.staging.spans import span_shape


@dataclass(frozen=True)
class StagingSettings:
    """What the service tells the engine, as the connector's extra configuration."""

    socket_path: str
    files_folder: str  # the service's open files, under /proc
    capacity: int  # bytes that one scheduler may have staged
    scheduler_cls: str | None  # the operator's --scheduler-cls, if any

    @classmethod
    def of(cls, config: VllmConfig) -> "StagingSettings":
        return cls(**config.ec_transfer_config.ec_connector_extra_config)


class Load(NamedTuple):
    claim: Claim
    path: str


@dataclass
class Loads(ECConnectorMetadata):
    loads: list[Load]


class StagingConnector(ECConnectorBase):
    # The scheduler sets these. Each takes a request, and a position or a span's index.
    can_go_on: Callable[[Any, int], bool]
    load_of: Callable[[Any, int], Load]

    def __init__(self, vllm_config: VllmConfig, role: Any) -> None:
        super().__init__(vllm_config, role)
        self._loads: list[Load] = []

    # In the scheduler

    def ensure_cache_available(self, request: Any, num_computed_tokens: int) -> bool:
        return self.can_go_on(request, num_computed_tokens)

    def has_cache_item(self, identifier: str) -> bool:
        """Always true: the engine has no tower, and a step ends before any unstaged span."""
        return True

    def update_state_after_alloc(self, request: Any, index: int) -> None:
        self._loads.append(self.load_of(request, index))

    def build_connector_meta(self, scheduler_output: Any) -> Loads:
        loads, self._loads = self._loads, []
        return Loads(loads)

    # In the workers of the first pipeline stage

    def start_load_caches(self, encoder_cache: dict[str, torch.Tensor], **kwargs: Any) -> None:
        for load in self._get_connector_metadata().loads:
            encoder_cache[load.claim.name] = self._load(load)

    def save_caches(self, encoder_cache: Any, mm_hash: str, **kwargs: Any) -> None:
        """Does nothing, since the engine computes no embeddings."""

    def _load(self, load: Load) -> torch.Tensor:
        parallel, group = self._vllm_config.parallel_config, get_tp_group()
        if parallel.tensor_parallel_size <= parallel.local_world_size:
            return self._copy_to_device(load)
        # The stage spans nodes, and only the first node has the staging area.
        if group.is_first_rank:
            return group.broadcast(self._copy_to_device(load))  # type: ignore[no-any-return]
        shape = span_shape(load.claim.name)
        return group.broadcast(torch.empty(shape, dtype=self._dtype, device=self._device))  # type: ignore[no-any-return]

    def _copy_to_device(self, load: Load) -> torch.Tensor:
        staged = torch.frombuffer(map_shared(load.path, load.claim.name), dtype=self._dtype)
        staged = staged.view(span_shape(load.claim.name))
        if self._device.type == "cpu":
            return staged.clone()  # a view would keep the staged memory alive in the engine's cache
        return async_tensor_h2d(staged, self._device)  # type: ignore[no-any-return]

    @property
    def _dtype(self) -> Any:
        return self._vllm_config.model_config.dtype

    @property
    def _device(self) -> torch.device:
        return torch.device(self._vllm_config.device_config.device_type)
