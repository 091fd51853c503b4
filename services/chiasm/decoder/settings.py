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
)

# `chiasm serve` gives its children a new TMPDIR each time, and the usual one in this variable.
LASTING_TMPDIR = "CHIASM_LASTING_TMPDIR"
# It names its own flags in this one, so that a decoder can suggest one for a misspelt flag.
SUGGESTED_FLAGS = "CHIASM_SUGGESTED_FLAGS"
# A decoder sets this variable for its engine on a CPU. A user may set it for a stock `vllm serve`.
CPU_OPERATORS = "CHIASM_CPU_OPERATORS"
# Any vLLM in this environment loads the plugin. This variable marks a decoder's own.
OUR_ENGINE = "CHIASM_OWNS_ENGINE"
# A decoder sets this one if it wants the start-up lines of plugin/reports.py.
REPORTS = "CHIASM_ENGINE_REPORTS"


class DecoderOptions(CacheSettings, DeviceSettings, NamingSettings):
    decoder_device: Literal["auto", "cuda", "cpu"] = Field(
        "auto",
        description="The language model runs on this device: cuda or cpu. With auto, it takes a "
        "GPU if there is one, and refuses to start if one is meant but does not work.",
    )
    allow_untested_vllm: bool = Field(
        False,
        description="With this on, a decoder starts on a release of vLLM that Chiasm has not been "
        "tested with. Schemas and tenants' priorities may then silently stop working.",
    )
    max_model_len: Annotated[int | None, WITH_SUFFIX] = Field(
        None,
        gt=1,
        description="A prompt and its answer may have this many tokens together, such as 32768 or "
        "32K. The default is the model's context length, but 32768 for some models on a CPU.",
    )
    tensor_parallel_size: int = Field(
        1, gt=0, description="Each layer is split over this many GPUs."
    )
    pipeline_parallel_size: int = Field(
        1, gt=0, description="The layers are divided into this many pipeline stages."
    )
    data_parallel_size: int = Field(
        1,
        gt=0,
        description="A decoder runs this many engines, over all its nodes. Each has its own "
        "requests and KV cache, and they share the experts.",
    )
    enable_expert_parallel: bool = Field(
        False,
        description="With this on, each GPU holds some whole experts in place of a part of each.",
    )
    gpu_memory_utilization: float | None = Field(
        None,
        gt=0,
        le=1,
        description="The engine takes this fraction of each GPU's memory. The default is 0.92, "
        "or what an encoder on the same GPU leaves.",
    )
    engine_args: str = Field(
        "",
        description="These arguments go to vLLM's engine, quoted as in a shell. On a command line "
        "they may also stand among the other flags.",
    )
    compile_cache_dir: Path | None = Field(
        None,
        description="This folder keeps what vLLM compiles, unless VLLM_CACHE_ROOT is set. The "
        "default is ~/.cache/vllm.",
    )
    lora_modules: CommaList = Field(
        [],
        description="Requests can pick these LoRA adapters by name. Each is given as NAME=FOLDER "
        "or NAME=HUB_ID.",
    )
    decoder_threads: int | None = Field(
        None,
        gt=0,
        description="Without a GPU, each of the engine's workers uses this many threads. By "
        "default, they divide the cores.",
    )
    max_sequences: int = Field(
        1024,
        gt=0,
        description="A decoder takes this many sequences, running or waiting, and refuses more.",
    )
    max_prefill_tokens: int = Field(
        1_048_576,
        gt=0,
        description="A decoder lets this many prompt tokens wait for prefill, and refuses more.",
    )
    max_embedding_bytes: Bytes = Field(
        ByteSize(8 * GIB),
        description="A decoder holds this many bytes of embeddings in host memory for its engine. "
        "Further ones wait their turn.",
    )
    embedding_timeout: float = Field(
        600,
        gt=0,
        description="A request fails after waiting this many seconds in a decoder with no "
        "embedding arriving.",
    )


class SplitSettings(BaseModel):
    """`chiasm serve` sets these itself."""

    role: Literal["both", "prefill", "decode"] = Field(
        "both",
        description="This role says what the decoder computes. With both, it does everything "
        "itself. With prefill, it only reads prompts, and with decode it can take their KV blocks "
        "from such a prefiller; those two need the nixl extra.",
    )
    transfer_port: Port = Field(
        5600,
        description="NIXL listens on this port if --role is prefill or decode. Further ranks take "
        "the next ports.",
    )
    transfer_timeout: float = Field(
        60,
        ge=3,
        description="A decoder gets this many seconds to read a prefiller's KV blocks and give a "
        "token. After that, it computes the prompt itself.",
    )

    @property
    def peer_role(self) -> str:
        return "prefiller" if self.role == "prefill" else "decoder"


def split_settings(options: DecoderOptions) -> SplitSettings:
    return options if isinstance(options, SplitSettings) else SplitSettings()


class DecoderSettings(DecoderOptions, SplitSettings):
    port: Port = Field(8003, description="The service listens for gRPC on this port.")
    metrics_port: Port = Field(9003, description="The service serves /metrics on this port.")
