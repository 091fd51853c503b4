"""The model class that vLLM runs: a family's language model, and no tower.

It is multimodal only so that vLLM accepts spans of ready-made embeddings for it.
"""

from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.interfaces import (
    SupportsEagle3,
    SupportsLoRA,
    SupportsMultiModal,
    SupportsPP,
)
from vllm.model_executor.models.utils import WeightsMapper, init_vllm_registered_model
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.processing import (
    BaseDummyInputsBuilder,
    BaseMultiModalProcessor,
    BaseProcessingInfo,
)

from chiasm.decoder.plugin.reports import with_progress

WEIGHT_SCALES = (".weight_scale", ".weight_scale_inv", ".scales")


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


def language_class(architecture: str) -> Any:
    """The class for MODULE:CLASS among vLLM's models."""
    module, _, name = architecture.partition(":")
    return getattr(import_module(f"vllm.model_executor.models.{module}"), name)


@MULTIMODAL_REGISTRY.register_processor(NoProcessor, info=SpanInfo, dummy_inputs=NoDummyInputs)
class ChiasmLanguageModel(nn.Module, SupportsMultiModal, SupportsPP, SupportsLoRA, SupportsEagle3):
    """Wraps vLLM's text-only model. vLLM reaches a MoE's experts by `get_language_model`."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = vllm_config.model_config.hf_config
        self._settings = self.config.chiasm
        architecture = self._settings["architecture"]
        with SupportsMultiModal._mark_language_model(self, vllm_config):
            # Add no prefix, so that layers keep the names that a quantization_config refers to.
            if ":" in architecture:
                kind = language_class(architecture)
                self.language_model = initialize_model(vllm_config, prefix=prefix, model_class=kind)
            else:
                self.language_model = init_vllm_registered_model(
                    vllm_config, prefix=prefix, architectures=[architecture]
                )
        self.make_empty_intermediate_tensors = self.language_model.make_empty_intermediate_tensors
        # vLLM reads these to apply LoRA adapters.
        for name in ("packed_modules_mapping", "embedding_modules"):
            setattr(self, name, getattr(self.language_model, name, {}))
        prefixes = self._settings["prefixes"].items()
        self.hf_to_vllm_mapper = WeightsMapper(
            orig_to_new_prefix={published: f"language_model.{own}" for published, own in prefixes}
        )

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

    def set_aux_hidden_state_layers(self, layers: tuple[int, ...]) -> None:
        self._eagle3_target().set_aux_hidden_state_layers(layers)

    def get_eagle3_default_aux_hidden_state_layers(self) -> Any:
        return self._eagle3_target().get_eagle3_default_aux_hidden_state_layers()

    def _eagle3_target(self) -> Any:
        if not isinstance(self.language_model, SupportsEagle3):
            raise ValueError(f"vLLM has no EAGLE3 for {type(self.language_model).__name__}")
        return self.language_model

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        convert = import_module(f"{self._settings['package']}.language").convert
        weights = with_progress(weights, self._settings["weight_bytes"])
        loaded = self.language_model.load_weights(convert(weights, self.config.to_dict()))
        if getattr(self.config, "quantization_config", None):
            self._check_scales(loaded)
        return {f"language_model.{name}" for name in loaded}

    def _check_scales(self, loaded: set[str]) -> None:
        """Refuses a quantised layer without scales, which vLLM would run uninitialised."""
        for layer_name, layer in self.language_model.named_modules():
            if not isinstance(layer, LinearBase):
                continue
            for name, _ in layer.named_parameters(layer_name):
                if name.endswith(WEIGHT_SCALES) and name not in loaded:
                    raise ValueError(
                        f"the quantization_config covers {layer_name}, "
                        "but the checkpoint has no scales for it"
                    )
