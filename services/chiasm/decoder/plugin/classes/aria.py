"""vLLM has no class of its own for Aria, but its GraniteMoeShared computes the same."""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.models.granitemoeshared import GraniteMoeSharedForCausalLM
from vllm.model_executor.models.interfaces import SupportsLoRA, SupportsMultiModal, SupportsPP
from vllm.model_executor.models.utils import WeightsMapper

from chiasm.decoder.plugin.spans import TakesSpans
from chiasm.models.split.weights import Weights


class Aria(nn.Module, SupportsMultiModal, SupportsPP, SupportsLoRA):
    _processor_factory = TakesSpans._processor_factory  # type: ignore[attr-defined]
    packed_modules_mapping = GraniteMoeSharedForCausalLM.packed_modules_mapping
    embedding_modules = GraniteMoeSharedForCausalLM.embedding_modules
    hf_to_vllm_mapper = WeightsMapper(  # for adapters
        orig_to_new_prefix={
            "model.language_model.": "language_model.model.",
            "lm_head.": "language_model.lm_head.",
        }
    )

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        self.config = vllm_config.model_config.hf_config
        with SupportsMultiModal._mark_language_model(self, vllm_config):
            self.language_model = GraniteMoeSharedForCausalLM(
                vllm_config=vllm_config, prefix=prefix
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

    def load_weights(self, weights: Weights) -> set[str]:
        """Takes them from the family's converter."""
        return {f"language_model.{name}" for name in self.language_model.load_weights(weights)}
