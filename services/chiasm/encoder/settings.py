from typing import Literal

from pydantic import ByteSize, Field

from chiasm.runtime.settings import MIB, Bytes, CacheSettings, DeviceSettings, Port


class EncoderOptions(CacheSettings, DeviceSettings):
    encoder_device: str = Field(
        "auto",
        description="Torch device of the vision tower, such as cpu, cuda or cuda:1. auto takes a "
        "GPU if there is one.",
    )
    encoder_threads: int | None = Field(
        None, gt=0, description="CPU threads of the vision tower. Defaults to one for each core."
    )
    encoder_gpu_memory_fraction: float | None = Field(
        None,
        gt=0,
        le=0.8,
        description="Largest fraction of its GPU's memory that an encoder may use.",
    )
    attention_kernel: Literal[
        "auto",
        "flash-attn-4",
        "flash-attn-3",
        "flash-attn-2",
        "flash-attn",
        "triton",
        "torch-varlen",
        "cudnn",
        "sdpa",
    ] = Field(
        "auto",
        description="Attention kernel of the vision tower: flash-attn-4, flash-attn-3 or "
        "flash-attn-2 (vLLM's builds), flash-attn, triton (ours), torch-varlen, cudnn or sdpa. "
        "auto takes the fastest on a GPU, timed at start, and sdpa on a CPU. A kernel that fails "
        "its start-up check is replaced.",
    )
    fused_steps: bool = Field(
        True,
        description="Use fused GPU kernels for the vision tower's rotary embedding, norms and "
        "activation.",
    )
    max_batch_patches: int | None = Field(
        None,
        gt=0,
        description="Most image patches in a batch. A larger unit runs alone. Defaults to 32768 "
        "on a GPU and 2048 on a CPU.",
    )
    max_queued_bytes: Bytes = Field(
        ByteSize(512 * MIB),
        description="Most bytes of pixels and embeddings that an encoder holds. It refuses more.",
    )


class EncoderSettings(EncoderOptions):
    port: Port = Field(8002, description="gRPC port.")
    metrics_port: Port = Field(9002, description="Port for /metrics.")
