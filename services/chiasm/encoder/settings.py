from typing import Literal

from pydantic import ByteSize, Field

from chiasm.settings import MIB, Bytes, CacheSettings, DeviceSettings, Port


class EncoderOptions(CacheSettings, DeviceSettings):
    encoder_device: str = Field(
        "auto", description="The tower's torch device: cpu, cuda, cuda:1. auto prefers cuda."
    )
    encoder_threads: int | None = Field(
        None, gt=0, description="CPU threads for the tower. By default, one for each core."
    )
    encoder_gpu_memory_fraction: float | None = Field(
        None, gt=0, le=0.8, description="Cap the tower at this share of a GPU that it shares."
    )
    attention_kernel: Literal[
        "auto",
        "flash-attn-4",
        "flash-attn-3",
        "flash-attn-2",
        "flash-attn",
        "torch-varlen",
        "cudnn",
        "sdpa",
    ] = Field(
        "auto",
        description="The tower's attention: flash-attn-4, -3 or -2 (vLLM's builds), flash-attn, "
        "torch-varlen, cudnn or sdpa. auto times them at start, and takes the quickest. "
        "One that fails its start-up check is skipped.",
    )
    fused_steps: bool = Field(
        True, description="On a GPU, fuse the tower's rotary, norms and activation."
    )
    max_batch_patches: int | None = Field(
        None,
        gt=0,
        description="Patches in one batch; a larger unit runs alone. "
        "By default 32768 on a GPU and 2048 on a CPU.",
    )
    max_queued_bytes: Bytes = Field(
        ByteSize(512 * MIB),
        description="Pixels and embeddings that an encoder holds before it refuses units.",
    )


class EncoderSettings(EncoderOptions):
    port: Port = Field(8002, description="The gRPC port.")
    metrics_port: Port = Field(9002, description="The port of /metrics.")
