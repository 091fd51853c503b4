"""vLLM's CPU worker, mended for seeded requests, long prompts and shared experts."""

from typing import Any

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from chiasm.cores import cores_are_shared
from chiasm.decoder import cpu_experts, cpu_latent_attention
from chiasm.decoder.cpu_sharing import CoreSharing


class SeedKeepingWorker(CPUWorker):
    """vLLM samples after every chunk of a prompt, and then rewinds the request's generator. A
    CPU's cannot be rewound, and trying kills the engine. So it sits those steps out."""

    def load_model(self, *args: Any, **kwargs: Any) -> Any:
        if self.model_config.dtype != torch.bfloat16:
            # vLLM picks its AMX kernels for quantised layers by the CPU alone, but they take only
            # bfloat16 inputs. The engine would die at its first request.
            torch.cpu._is_amx_tile_supported = lambda: False
        cpu_latent_attention.install()
        cpu_experts.install()
        self._sharing = CoreSharing() if cores_are_shared() else None
        return super().load_model(*args, **kwargs)

    def execute_model(self, scheduler_output: Any) -> Any:
        if self._sharing is None or not scheduler_output.total_num_scheduled_tokens:
            return super().execute_model(scheduler_output)
        longest = max(scheduler_output.num_scheduled_tokens.values())
        with self._sharing.step(reads_a_prompt=longest > 1):
            return super().execute_model(scheduler_output)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        if self.use_v2_model_runner:  # chosen where Triton has a CPU backend; it has no generators
            return super().sample_tokens(*args, **kwargs)
        generators = self.model_runner.input_batch.generators
        in_prefill = self.model_runner.discard_request_mask.np
        set_aside = {row: generators.pop(row) for row in list(generators) if in_prefill[row]}
        try:
            return super().sample_tokens(*args, **kwargs)
        finally:
            generators.update(set_aside)
