from typing import Literal

from pydantic import ByteSize, Field

from chiasm.runtime.settings import MIB, Bytes, CacheSettings, DeviceSettings, Port


class EncoderOptions(CacheSettings, DeviceSettings):
    encoder_device: str = Field(
        "auto",
        description="The vision tower runs on this torch device, such as cpu, cuda or cuda:1. "
        "With auto, it takes a GPU if there is one.",
    )
    encoder_threads: int | None = Field(
        None,
        gt=0,
        description="The vision tower uses this many CPU threads. The default is one for each "
        "core.",
    )
    encoder_gpu_memory_fraction: float | None = Field(
        None,
        gt=0,
        le=0.8,
        description="An encoder may use at most this fraction of its GPU's memory.",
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
        description="The vision tower uses this attention kernel: flash-attn-4, flash-attn-3 or "
        "flash-attn-2 (vLLM's builds), flash-attn, torch-varlen, cudnn or sdpa. With auto, a GPU "
        "times them at start and takes the fastest, and a CPU takes sdpa. A kernel that fails its "
        "start-up check is replaced by another.",
    )
    fused_steps: bool = Field(
        True,
        description="With this on, the vision tower uses fused GPU kernels for its rotary "
        "embedding, norms and activation.",
    )
    max_batch_patches: int | None = Field(
        None,
        gt=0,
        description="A batch holds at most this many image patches, and a larger unit runs alone. "
        "The default is 32768 on a GPU and 2048 on a CPU.",
    )
    max_queued_bytes: Bytes = Field(
        ByteSize(512 * MIB),
        description="An encoder holds this many bytes of pixels and embeddings, and refuses more.",
    )


class EncoderSettings(EncoderOptions):
    port: Port = Field(8002, description="The service listens for gRPC on this port.")
    metrics_port: Port = Field(9002, description="The service serves /metrics on this port.")
