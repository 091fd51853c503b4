"""Kimi's classes, made to take adapters under the names that transformers gives their layers."""

from vllm.model_executor.models.interfaces import SupportsLoRA
from vllm.model_executor.models.kimi_k25 import KimiK25ForConditionalGeneration
from vllm.model_executor.models.kimi_vl import KimiVLForConditionalGeneration
from vllm.model_executor.models.module_mapping import MultiModelKeys
from vllm.model_executor.models.utils import WeightsMapper

TRANSFORMERS_NAMES = WeightsMapper(
    orig_to_new_prefix={
        "model.language_model.": "language_model.model.",
        "lm_head.": "language_model.lm_head.",
    }
)


class KimiK25(KimiK25ForConditionalGeneration):
    hf_to_vllm_mapper = KimiK25ForConditionalGeneration.hf_to_vllm_mapper | TRANSFORMERS_NAMES


class KimiVl(KimiVLForConditionalGeneration, SupportsLoRA):
    hf_to_vllm_mapper = TRANSFORMERS_NAMES

    def get_mm_mapping(self) -> MultiModelKeys:
        return MultiModelKeys.from_string_field(language_model="language_model.")
