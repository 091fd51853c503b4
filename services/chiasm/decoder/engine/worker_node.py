"""A headless node of a multi-node decoder. It only runs workers, which the first node drives."""

import asyncio

from vllm import AsyncEngineArgs
from vllm.plugins import load_general_plugins
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from chiasm.decoder.engine.arguments import AS_A_SERVER
from chiasm.runtime.errors import StartupError


class WorkerNode:
    def __init__(self, args: AsyncEngineArgs) -> None:
        """Blocks until the nodes have found each other and this one's layers are loaded."""
        load_general_plugins()
        config = args.create_engine_config(AS_A_SERVER, headless=True)
        self._executor = MultiprocExecutor(config, monitor_workers=False)

    async def watch(self) -> None:
        await asyncio.to_thread(self._executor.start_worker_monitor, inline=True)
        raise StartupError("a vLLM worker has died")

    def close(self) -> None:
        self._executor.shutdown()
