"""vLLM's CPU worker, mended for seeded requests, long prompts and shared experts."""

from typing import Any

from vllm.v1.worker.cpu_worker import CPUWorker

from chiasm.decoder import cpu_experts, cpu_latent_attention


class SeedKeepingWorker(CPUWorker):
    """vLLM samples after every chunk of a prompt, and then rewinds the request's generator. A
    CPU's cannot be rewound, and trying kills the engine. So it sits those steps out."""

    def load_model(self, *args: Any, **kwargs: Any) -> Any:
        cpu_latent_attention.install()
        cpu_experts.install()
        return super().load_model(*args, **kwargs)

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
