"""vLLM's CPU worker, made to share its cores with encoders."""

from typing import Any

from vllm.v1.worker.cpu_worker import CPUWorker

from chiasm.decoder.plugin.cpu.core_sharing import CoreSharing


class CoreSharingWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._sharing = CoreSharing()

    def execute_model(self, scheduler_output: Any) -> Any:
        if not scheduler_output.total_num_scheduled_tokens:
            return super().execute_model(scheduler_output)
        longest = max(scheduler_output.num_scheduled_tokens.values())
        with self._sharing.step(reads_a_prompt=longest > 1):
            return super().execute_model(scheduler_output)
