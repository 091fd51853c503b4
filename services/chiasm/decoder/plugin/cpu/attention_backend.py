"""`attention`, as one of vLLM's attention backends. Unlike vLLM's own for CPUs, it lets an image's
tokens attend both ways where a model asks for that, as Gemma does."""

from typing import Any

from torch import Tensor
from vllm.v1.attention.backend import AttentionImpl, AttentionMetadataBuilder, AttentionType
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

from chiasm.decoder.plugin.cpu.attention import Layer, Step
from chiasm.decoder.plugin.cpu.refusals import Unsupported


class Builder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # vLLM declares it abstract
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False, **_: Any
    ) -> Step:
        batch = common_attn_metadata
        return Step(
            batch.query_start_loc[: batch.num_reqs + 1].tolist(),
            batch.seq_lens[: batch.num_reqs].tolist(),
            batch.block_table_tensor,
            batch.slot_mapping[: batch.num_actual_tokens],
            batch.mm_req_doc_ranges or {},
            is_causal=batch.causal is True,
        )


class Attention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        **options: Any,
    ) -> None:
        if alibi_slopes is not None:
            raise Unsupported("attention with ALiBi")
        if attn_type not in (AttentionType.DECODER, AttentionType.ENCODER_ONLY):
            raise Unsupported(f"attention of the type {attn_type}")
        if others := [name for name, value in options.items() if value is not None]:
            raise Unsupported(f"attention with {' and '.join(others)}")  # such as sinks
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self.sliding_window, self.logits_soft_cap = sliding_window or 0, logits_soft_cap or 0
        self._looks_both_ways = attn_type == AttentionType.ENCODER_ONLY
        self._owns_cache = kv_sharing_target_layer_name is None

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        if attn_metadata is None:  # a profiling run
            return output.zero_()
        settings = Layer(self.scale, self.sliding_window, self.logits_soft_cap, layer.use_mm_prefix)
        if self._looks_both_ways:
            attn_metadata.attend_both_ways(settings, query, key, value, output)
            return output
        if not attn_metadata.is_causal:
            raise Unsupported("attention over a cache that is not causal")
        if self._owns_cache:
            attn_metadata.store(key, value, kv_cache)
        attn_metadata.attend(settings, query, kv_cache, output)
        return output


class Backend(CPUAttentionBackend):
    forward_includes_kv_cache_update = True

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return Attention

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return False
