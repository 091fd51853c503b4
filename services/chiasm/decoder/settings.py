from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ByteSize, Field

from chiasm.runtime.settings import (
    GIB,
    WITH_SUFFIX,
    Bytes,
    CacheSettings,
    CommaList,
    DeviceSettings,
    NamingSettings,
    Port,
    ReasoningSettings,
)

# `chiasm serve` gives its children a new TMPDIR each time, and the usual one in this variable.
LASTING_TMPDIR = "CHIASM_LASTING_TMPDIR"
# It names its own flags in this one, so that a decoder can suggest one for a misspelt flag.
SUGGESTED_FLAGS = "CHIASM_SUGGESTED_FLAGS"
# Any vLLM in this environment loads the plugin. This variable marks a decoder's own.
OUR_ENGINE = "CHIASM_OWNS_ENGINE"
# A decoder sets this one if it wants the start-up lines of plugin/reports.py.
REPORTS = "CHIASM_ENGINE_REPORTS"


class DecoderOptions(CacheSettings, DeviceSettings, NamingSettings, ReasoningSettings):
    decoder_device: Literal["auto", "cuda", "cpu"] = Field(
        "auto",
        description="Device of the language model: cuda or cpu. auto takes a GPU if there is one, "
        "and refuses to start if one is meant but does not work.",
    )
    allow_untested_vllm: bool = Field(
        False,
        description="Start on a release of vLLM that Chiasm has not been tested with. Schemas and "
        "tenants' priorities may then silently stop working.",
    )
    max_model_len: Annotated[int | None, WITH_SUFFIX] = Field(
        None,
        gt=1,
        description="Most tokens in a prompt and its answer together, such as 32768 or 32K. "
        "Defaults to the model's context length, but to 32768 for some models on a CPU.",
    )
    tensor_parallel_size: int = Field(1, gt=0, description="GPUs over which each layer is split.")
    pipeline_parallel_size: int = Field(
        1, gt=0, description="Pipeline stages into which the layers are divided."
    )
    data_parallel_size: int = Field(
        1,
        gt=0,
        description="Engines in a decoder, over all its nodes. Each has its own requests and KV "
        "cache, and they share the experts.",
    )
    enable_expert_parallel: bool = Field(
        False, description="Give each GPU some whole experts, in place of a part of each."
    )
    gpu_memory_utilization: float | None = Field(
        None,
        gt=0,
        le=1,
        description="Fraction of each GPU's memory for the engine. Defaults to 0.92, or to what "
        "an encoder on the same GPU leaves.",
    )
    engine_args: str = Field(
        "",
        description="Arguments for vLLM's engine, quoted as in a shell. On a command line they "
        "may also stand among the other flags.",
    )
    compile_cache_dir: Path | None = Field(
        None,
        description="Folder for what vLLM compiles, unless VLLM_CACHE_ROOT is set. Defaults to "
        "~/.cache/vllm.",
    )
    lora_modules: CommaList = Field(
        [],
        description="LoRA adapters that requests can pick by name, each as NAME=FOLDER or "
        "NAME=HUB_ID.",
    )
    tool_call_parser: str | None = Field(
        None,
        description="vLLM's parser for the tool calls of a model without a tuned family. By "
        "default the checkpoint's response template is used, or else a prompt and a grammar.",
    )
    decoder_threads: int | None = Field(
        None,
        gt=0,
        description="Threads of each of the engine's workers on a CPU. By default, they divide "
        "the cores.",
    )
    max_sequences: int = Field(
        1024,
        gt=0,
        description="Most sequences, running or waiting, that a decoder takes. It refuses more.",
    )
    max_chunk_delay: float = Field(
        0.05,
        ge=0,
        le=1,
        description="Most seconds that a decoder with 40 or more sequences holds tokens back, to "
        "send several in one chunk. A first token never waits.",
    )
    max_prefill_tokens: int = Field(
        1_048_576,
        gt=0,
        description="Most prompt tokens that a decoder lets wait for prefill. It refuses more.",
    )
    max_embedding_bytes: Bytes = Field(
        ByteSize(8 * GIB),
        description="Most bytes of embeddings that a decoder holds in host memory for its engine. "
        "Further ones wait.",
    )
    embedding_timeout: float = Field(
        600,
        gt=0,
        description="Seconds that a request may wait in a decoder with no embedding arriving, "
        "before it fails.",
    )


class RoleSettings(BaseModel):
    """`chiasm serve` sets these itself."""

    role: Literal["both", "prefill", "decode"] = Field(
        "both",
        description="What the decoder computes: both (everything), prefill (only prompts), or "
        "decode (it can take prompts' KV blocks from a prefiller). The last two need the nixl "
        "extra.",
    )
    transfer_port: Port = Field(
        5600,
        description="NIXL's port, if --role is prefill or decode. Further ranks take the next "
        "ports.",
    )
    transfer_timeout: float = Field(
        60,
        ge=3,
        description="Seconds that a decoder gets to read a prefiller's KV blocks and give a "
        "token. After that, it computes the prompt itself.",
    )

    @property
    def peer_role(self) -> str:
        return "prefiller" if self.role == "prefill" else "decoder"


class DecoderSettings(DecoderOptions, RoleSettings):
    port: Port = Field(8003, description="gRPC port.")
    metrics_port: Port = Field(9003, description="Port for /metrics.")
