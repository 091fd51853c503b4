from pydantic import ByteSize, Field

from chiasm.settings import GIB, Bytes, CacheSettings, DeviceSettings, NamingSettings, Port


class DecoderOptions(CacheSettings, DeviceSettings, NamingSettings):
    max_model_len: int | None = Field(
        None, gt=1, description="The context length in tokens. By default, the model's."
    )
    tensor_parallel_size: int = Field(1, gt=0, description="GPUs that share each layer.")
    pipeline_parallel_size: int = Field(
        1, gt=0, description="Groups of GPUs that share the layers."
    )
    enable_expert_parallel: bool = Field(False, description="Spread whole experts over the GPUs.")
    gpu_memory_utilization: float | None = Field(
        None,
        gt=0,
        le=1,
        description="The engine's share of each GPU. By default vLLM's, or what an encoder leaves.",
    )
    engine_args: str = Field(
        "", description='More vLLM engine arguments, as in a shell: "--max-num-seqs 64".'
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


class DecoderSettings(DecoderOptions):
    port: Port = Field(8003, description="The gRPC port.")
    metrics_port: Port = Field(9003, description="The port of /metrics.")
