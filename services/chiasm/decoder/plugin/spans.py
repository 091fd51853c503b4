"""A tuned family's engine gets no processor: it would go unused, and Kimi-VL's is remote code.

vLLM asks it only which media a model takes, and how large an item can be.
"""

from collections.abc import Mapping
from typing import Any

from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.processing import (
    BaseDummyInputsBuilder,
    BaseMultiModalProcessor,
    BaseProcessingInfo,
)

from chiasm.decoder.plugin.notes import Notes


class SpanInfo(BaseProcessingInfo):
    def get_supported_mm_limits(self) -> Mapping[str, int | None]:
        return {"image": None}

    def get_mm_max_tokens_per_item(self, seq_len: int, mm_counts: Any) -> Mapping[str, int]:
        # This also sizes the engine's embedding cache on the device, so it is kept small.
        notes = Notes.of(self.ctx.model_config)
        assert notes
        return {"image": min(seq_len, notes.max_unit_rows)}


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
class TakesSpans:
    """Stands for a model's class, where vLLM looks for its processor."""


def install() -> None:
    def class_of(config: Any) -> Any:
        own = type(MULTIMODAL_REGISTRY)._get_model_cls(MULTIMODAL_REGISTRY, config)
        notes = Notes.of(config)
        return TakesSpans if notes and notes.max_unit_rows else own

    MULTIMODAL_REGISTRY._get_model_cls = class_of
