from typing import Any

from vllm.model_executor.models import idefics3, smolvlm
from vllm.model_executor.models.interfaces import SupportsPP


class Idefics3(idefics3.Idefics3ForConditionalGeneration, SupportsPP):
    """Its Llama runs in pipeline stages, which vLLM's class does not declare."""

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.make_empty_intermediate_tensors = self.model.text_model.make_empty_intermediate_tensors


class SmolVlm(Idefics3):
    _processor_factory = smolvlm.SmolVLMForConditionalGeneration._processor_factory
