"""vLLM's NIXL connector, which moves KV blocks from a prefiller to a decoder."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole, nixl
from vllm.distributed.nixl_utils import nixl_agent_config
from vllm.platforms import current_platform

POLL_TIMEOUT_US = 10_000  # an event ends the wait sooner


class NixlConnector(nixl.NixlConnector):  # vLLM also looks for it by this name
    def __init__(self, vllm_config: VllmConfig, role: Any, kv_cache_config: Any) -> None:
        computes_on_cpu = role == KVConnectorRole.WORKER and current_platform.is_cpu()
        with _without_pinning_or_spinning() if computes_on_cpu else nullcontext():
            super().__init__(vllm_config, role, kv_cache_config)
        # Set the side channel's address here: vLLM's variable for the port is in the key of its
        # compile cache, so each new port would recompile.
        if scheduler := self.connector_scheduler:
            address = vllm_config.kv_transfer_config.kv_connector_extra_config
            rank = vllm_config.parallel_config.data_parallel_index
            scheduler.side_channel_host = address["host"]
            scheduler.side_channel_port = address["port"] + rank

    def register_kv_caches(self, *args: Any, **kwargs: Any) -> None:
        """Hides the model's path from NIXL's compatibility check, since each engine has its own
        folder. Gateways check that the engines have the same weights."""
        model = self._vllm_config.model_config
        path, model.model = model.model, "chiasm"
        try:
            super().register_kv_caches(*args, **kwargs)
        finally:
            model.model = path


@contextmanager
def _without_pinning_or_spinning() -> Iterator[None]:
    """Undoes two costs of starting NIXL on a CPU: vLLM pins the compute thread to one core, and
    NIXL's progress thread busy-polls, for which its Python interface has no setting."""
    cores, bindings = os.sched_getaffinity(0), sys.modules[nixl_agent_config.__module__].nixlBind
    make_agent = bindings.nixlAgent

    def make_sleeping_agent(name: str, config: Any) -> Any:
        config.pthrDelay = POLL_TIMEOUT_US
        return make_agent(name, config)

    bindings.nixlAgent = make_sleeping_agent
    try:
        yield
    finally:
        bindings.nixlAgent = make_agent
        os.sched_setaffinity(0, cores)
