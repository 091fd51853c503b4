from pathlib import Path
from typing import Literal

from pydantic import ByteSize, Field

from chiasm.runtime.settings import (
    GIB,
    MIB,
    PEER_FORMS,
    Bytes,
    CommaList,
    JsonObject,
    MediaSettings,
    NamingSettings,
    Port,
    ReasoningSettings,
    StorageSettings,
    WeightlessSettings,
)

# The gateway's settings that may differ between its models.
MODEL_SETTINGS = (
    "model",
    "revision",
    "served_model_name",
    "encoder_impl",
    "mm_processor_kwargs",
    "reasoning_parser",
    "chat_template",
    "default_chat_template_kwargs",
    "resizer",
    "label_pages",
    "generation_config",
    "override_generation_config",
    "max_images",
    "max_videos",
    "max_audios",
    "max_decoder_prefill_tokens",
)
PEER_SETTINGS = ("preprocessor_peers", "decoder_peers", "prefiller_peers", "merge_metrics")


class GatewayOptions(MediaSettings, NamingSettings, ReasoningSettings, StorageSettings):
    port: Port = Field(8000, description="HTTP port.")
    models: Path | None = Field(
        None,
        description="YAML or JSON file that lists several models and their flags, in place of "
        "MODEL. A gateway reloads it when it changes.",
    )
    api_key: CommaList = Field(
        [],
        repr=False,
        description="API keys, of which clients must send one. By default, they need none.",
    )
    tenants: Path | None = Field(
        None, description="YAML or JSON file of tenants and their keys. Reloaded when it changes."
    )
    ssl_certfile: Path | None = Field(
        None, description="Certificate for HTTPS. Reloaded when it changes."
    )
    ssl_keyfile: Path | None = Field(
        None, description="Private key for HTTPS, if --ssl-certfile does not hold it."
    )
    ssl_ca_certs: Path | None = Field(
        None, description="File of the authorities that may sign clients' certificates."
    )
    ssl_cert_reqs: int = Field(
        0,
        ge=0,
        le=2,
        description="Whether a client's certificate is ignored (0), optional (1) or required (2).",
    )
    ssl_ciphers: str | None = Field(None, description="Ciphers for TLS 1.2, in OpenSSL's format.")
    allowed_origins: CommaList = Field(
        [], description="Origins of the web pages that may call the API (CORS). * allows all."
    )
    chat_template: str | None = Field(
        None,
        description="Jinja template to use in place of the checkpoint's, as a file or as text.",
    )
    default_chat_template_kwargs: JsonObject = Field(
        {}, description="Defaults for a request's chat_template_kwargs."
    )
    resizer: Literal["fast", "pillow"] = Field(
        "fast",
        description="Library that resizes images and video frames. The fast one's pixels are "
        "nearly Pillow's.",
    )
    label_pages: Literal["auto", "on", "off"] = Field(
        "auto",
        description="Whether the model sees documents' names and page numbers: on, off, or auto "
        "(on, except for architectures that are made for OCR, and Docling).",
    )
    generation_config: str = Field(
        "auto",
        description="Source of sampling defaults: auto (the checkpoint), vllm (vLLM's own), or a "
        "folder with a generation_config.json.",
    )
    override_generation_config: JsonObject = Field(
        {},
        description="Values that override --generation-config. A max_new_tokens among them limits "
        "every answer.",
    )
    max_body_bytes: Bytes = Field(ByteSize(128 * MIB), description="Largest request body.")
    max_json_depth: int = Field(
        64, gt=0, le=200, description="Deepest nesting of a request's JSON."
    )
    max_images: int = Field(256, ge=0, description="Most images and documents in a request.")
    max_videos: int = Field(8, ge=0, description="Most videos in a request.")
    max_audios: int = Field(32, ge=0, description="Most sound recordings in a request.")
    max_decoder_prefill_tokens: int = Field(
        512,
        gt=0,
        description="Most uncached prompt tokens that a decoder computes itself when there are "
        "prefillers.",
    )
    max_requests: int = Field(
        1024, gt=0, description="Most requests that a gateway serves at once. It refuses more."
    )
    max_connections: int | None = Field(
        None,
        gt=0,
        description="Most open connections of a gateway, which closes the longest idle to make "
        "room. Defaults to twice --max-requests, plus 1024.",
    )
    max_held_bytes: Bytes = Field(
        ByteSize(2 * GIB),
        description="Most bytes of bodies, replies and inline embeddings that a gateway holds. It "
        "refuses more.",
    )
    max_file_bytes: Bytes = Field(ByteSize(512 * MIB), description="Largest file to store.")
    max_storage_requests: int = Field(
        64, gt=0, description="Most requests for files and batches that a gateway serves at once."
    )
    max_upload_bytes: Bytes = Field(
        ByteSize(4 * GIB),
        description="Most bytes of uploads that a gateway holds in temporary files.",
    )
    batch_concurrency: int = Field(
        64,
        ge=0,
        description="Lines of batches that a gateway answers at once. With 0 it takes none.",
    )
    client_timeout: float = Field(
        120,
        gt=0,
        description="Seconds that a client gets to send its headers or its body, or to read a "
        "streamed event.",
    )
    sse_keep_alive_interval: float = Field(
        15,
        ge=0,
        description="Seconds of silence after which a stream gets a keep-alive comment. 0 sends "
        "none.",
    )


class GatewaySettings(GatewayOptions, WeightlessSettings):
    preprocessor_peers: CommaList = Field(
        ["127.0.0.1:8001"], description=f"Addresses of preprocessors: {PEER_FORMS}"
    )
    decoder_peers: CommaList = Field(
        ["127.0.0.1:8003"], description=f"Addresses of decoders: {PEER_FORMS}"
    )
    prefiller_peers: CommaList = Field([], description=f"Addresses of prefillers: {PEER_FORMS}")
    merge_metrics: CommaList = Field(
        [],
        description="Services whose metrics the gateway adds to its own /metrics, each as "
        "SERVICE=HOST:PORT.",
    )
