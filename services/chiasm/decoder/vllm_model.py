"""The model class that vLLM runs: a family's language model, and no tower.

It is multimodal only so that vLLM accepts spans of ready-made embeddings for it.
"""

from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.models.interfaces import SupportsMultiModal, SupportsPP
from vllm.model_executor.models.utils import init_vllm_registered_model
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.processing import (
    BaseDummyInputsBuilder,
    BaseMultiModalProcessor,
    BaseProcessingInfo,
)


class SpanInfo(BaseProcessingInfo):
    def get_supported_mm_limits(self) -> Mapping[str, int | None]:
        return {"image": None}

    def get_mm_max_tokens_per_item(self, seq_len: int, mm_counts: Any) -> Mapping[str, int]:
        # This also sizes the engine's embedding cache on the device, so it is kept small.
        return {"image": min(seq_len, self.get_hf_config().chiasm["max_unit_rows"])}


class NoDummyInputs(BaseDummyInputsBuilder):
    def get_dummy_text(self, mm_counts: Any) -> str:
        return ""

    def get_dummy_mm_data(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {}


class NoProcessor(BaseMultiModalProcessor):
    def _get_mm_fields_config(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {}

    def _get_prompt_updates(self, *args: Any, **kwargs: Any) -> list[Any]:
        return []


@MULTIMODAL_REGISTRY.register_processor(NoProcessor, info=SpanInfo, dummy_inputs=NoDummyInputs)
class ChiasmLanguageModel(nn.Module, SupportsMultiModal, SupportsPP):
    """vLLM finds a MoE language model's expert interface through `get_language_model`."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self._settings = vllm_config.model_config.hf_config.chiasm
        with SupportsMultiModal._mark_language_model(self, vllm_config):
            # No prefix of ours: layers keep the names that a quantization_config refers to.
            self.language_model = init_vllm_registered_model(
                vllm_config, prefix=prefix, architectures=[self._settings["architecture"]]
            )
        self.make_empty_intermediate_tensors = self.language_model.make_empty_intermediate_tensors

    def embed_multimodal(self, **kwargs: object) -> list[Tensor]:
        return []

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: object,
    ) -> Any:
        if intermediate_tensors is not None:
            inputs_embeds = None
        return self.language_model(input_ids, positions, intermediate_tensors, inputs_embeds)

    def compute_logits(self, hidden_states: Tensor) -> Any:
        return self.language_model.compute_logits(hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        convert = import_module(f"{self._settings['package']}.language").convert
        loaded = self.language_model.load_weights(convert(weights))
        return {f"language_model.{name}" for name in loaded}
