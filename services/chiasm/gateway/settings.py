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
    NamingSettings,
    Port,
    WeightlessSettings,
)


class GatewayOptions(NamingSettings):
    port: Port = Field(8000, description="The gateway listens for HTTP on this port.")
    api_key: CommaList = Field(
        [],
        repr=False,
        description="Clients must present one of these API keys. By default, they need none.",
    )
    tenants: Path | None = Field(
        None,
        description="This YAML or JSON file lists the tenants and their keys. It is read again "
        "when it changes.",
    )
    ssl_certfile: Path | None = Field(
        None,
        description="The gateway serves HTTPS with this certificate, which is read again when it "
        "changes.",
    )
    ssl_keyfile: Path | None = Field(
        None, description="This file holds the private key, if --ssl-certfile does not."
    )
    ssl_ca_certs: Path | None = Field(
        None, description="Clients' certificates must be signed by an authority in this file."
    )
    ssl_cert_reqs: int = Field(
        0,
        ge=0,
        le=2,
        description="This number says whether a client's certificate is ignored (0), optional (1) "
        "or required (2).",
    )
    ssl_ciphers: str | None = Field(
        None, description="TLS 1.2 connections may use these ciphers, given in OpenSSL's format."
    )
    allowed_origins: CommaList = Field(
        [], description="Web pages from these origins may call the API (CORS). A * allows all."
    )
    reasoning_parser: str = Field(
        "auto",
        description="This parser separates the model's reasoning from its answer. It is auto (the "
        "model family's), none, kimi (for Kimi-VL), kimi_k2 or qwen3.",
    )
    chat_template: str | None = Field(
        None,
        description="This Jinja template, given as a file or as text, replaces the checkpoint's.",
    )
    default_chat_template_kwargs: JsonObject = Field(
        {}, description="This JSON object gives defaults for a request's chat_template_kwargs."
    )
    mm_processor_kwargs: JsonObject = Field(
        {}, description="This JSON object gives defaults for a request's mm_processor_kwargs."
    )
    resizer: Literal["fast", "pillow"] = Field(
        "fast",
        description="Images and video frames are resized with this library. The fast one's pixels "
        "are nearly Pillow's.",
    )
    generation_config: str = Field(
        "auto",
        description="Sampling defaults come from this source. It is auto (the checkpoint), vllm "
        "(vLLM's own defaults), or a folder with a generation_config.json.",
    )
    override_generation_config: JsonObject = Field(
        {},
        description="This JSON object overrides the defaults from --generation-config. A "
        "max_new_tokens in it limits every answer.",
    )
    max_body_bytes: Bytes = Field(
        ByteSize(128 * MIB), description="A request's body may be at most this large."
    )
    max_json_depth: int = Field(
        64, gt=0, le=200, description="A request's JSON may nest at most this deep."
    )
    max_images: int = Field(
        256, ge=0, description="A request may hold at most this many images and documents."
    )
    max_videos: int = Field(8, ge=0, description="A request may hold at most this many videos.")
    max_decoder_prefill_tokens: int = Field(
        512,
        gt=0,
        description="A prompt goes to a prefiller, if there are any, when its decoder would have "
        "to compute more than this many tokens.",
    )
    max_requests: int = Field(
        1024, gt=0, description="A gateway serves this many requests at once, and refuses more."
    )
    max_connections: int | None = Field(
        None,
        gt=0,
        description="A gateway keeps this many connections open, and closes the longest idle to "
        "make room. The default is twice --max-requests, plus 1024.",
    )
    max_held_bytes: Bytes = Field(
        ByteSize(2 * GIB),
        description="A gateway holds this many bytes of bodies, replies and inline embeddings, "
        "and refuses more.",
    )
    client_timeout: float = Field(
        120,
        gt=0,
        description="A client gets this many seconds to send its headers or its body, or to read "
        "a streamed event.",
    )
    sse_keep_alive_interval: float = Field(
        15,
        ge=0,
        description="A stream gets a keep-alive comment after this many seconds of silence. With "
        "0 it gets none.",
    )


class GatewaySettings(GatewayOptions, WeightlessSettings):
    preprocessor_peers: CommaList = Field(
        ["127.0.0.1:8001"],
        description=f"The gateway finds preprocessors at these addresses: {PEER_FORMS}",
    )
    decoder_peers: CommaList = Field(
        ["127.0.0.1:8003"],
        description=f"The gateway finds decoders at these addresses: {PEER_FORMS}",
    )
    prefiller_peers: CommaList = Field(
        [], description=f"The gateway finds prefillers at these addresses: {PEER_FORMS}"
    )
    merge_metrics: CommaList = Field(
        [],
        description="The gateway adds these services' metrics to its own /metrics. Each is given "
        "as SERVICE=HOST:PORT.",
    )
