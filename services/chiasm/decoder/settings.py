from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ByteSize, Field

from chiasm.settings import (
    GIB,
    WITH_SUFFIX,
    Bytes,
    CacheSettings,
    CommaList,
    DeviceSettings,
    NamingSettings,
    Port,
)

# `chiasm serve` gives its children a new TMPDIR each time, and the usual one in this variable.
LASTING_TMPDIR = "CHIASM_LASTING_TMPDIR"


class DecoderOptions(CacheSettings, DeviceSettings, NamingSettings):
    max_model_len: Annotated[int | None, WITH_SUFFIX] = Field(
        None,
        gt=1,
        description="The context length in tokens, such as 32768 or 32K. By default, the model's.",
    )
    tensor_parallel_size: int = Field(1, gt=0, description="GPUs that share each layer.")
    pipeline_parallel_size: int = Field(
        1, gt=0, description="Groups of GPUs that share the layers."
    )
    data_parallel_size: int = Field(
        1,
        gt=0,
        description="Engines in one decoder, over all its nodes. Each has its own requests and KV "
        "cache, and they share the experts.",
    )
    enable_expert_parallel: bool = Field(False, description="Spread whole experts over the GPUs.")
    gpu_memory_utilization: float | None = Field(
        None,
        gt=0,
        le=1,
        description="The engine's share of each GPU. By default vLLM's, or what an encoder leaves.",
    )
    engine_args: str = Field(
        "",
        description="vLLM's engine arguments, quoted as in a shell. "
        "On a command line they may also stand among the other flags.",
    )
    compile_cache_dir: Path | None = Field(
        None,
        description="Where vLLM keeps what it compiles, unless VLLM_CACHE_ROOT is set. "
        "By default ~/.cache/vllm.",
    )
    lora_modules: CommaList = Field(
        [], description="LoRA adapters that requests pick by name: NAME=FOLDER or NAME=HUB_ID."
    )
    decoder_threads: int | None = Field(
        None,
        gt=0,
        description="Threads for each worker without a GPU. By default they share the cores.",
    )
    max_sequences: int = Field(
        1024, gt=0, description="Sequences, running or waiting, before a decoder refuses more."
    )
    max_prefill_tokens: int = Field(
        1_048_576, gt=0, description="Prompt tokens awaiting prefill before a decoder refuses more."
    )
    max_embedding_bytes: Bytes = Field(
        ByteSize(8 * GIB),
        description="Host memory for the embeddings that are staged for the engine. "
        "Further ones wait their turn.",
    )
    embedding_timeout: float = Field(
        600,
        gt=0,
        description="Seconds that a request may wait in a decoder with no embedding arriving.",
    )


class SplitSettings(BaseModel):
    """`chiasm serve` sets these itself."""

    role: Literal["both", "prefill", "decode"] = Field(
        "both",
        description="With prefill it only reads prompts. With decode it can take their KV blocks "
        "from such a prefiller. Either needs the nixl extra.",
    )
    transfer_port: Port = Field(
        5600, description="With either role, NIXL's port. Further ranks take the next ones."
    )
    transfer_timeout: float = Field(
        60,
        ge=3,
        description="Seconds that decoders get to read a prefiller's blocks and give a token. "
        "They then compute the prompt themselves.",
    )

    @property
    def peer_role(self) -> str:
        return "prefiller" if self.role == "prefill" else "decoder"


def split_settings(options: DecoderOptions) -> SplitSettings:
    return options if isinstance(options, SplitSettings) else SplitSettings()


class DecoderSettings(DecoderOptions, SplitSettings):
    port: Port = Field(8003, description="The gRPC port.")
    metrics_port: Port = Field(9003, description="The port of /metrics.")
