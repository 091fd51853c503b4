from pathlib import Path

from pydantic import ByteSize, Field

from chiasm.settings import GIB, MIB, PEER_FORMS, Bytes, CommaList, JsonObject, NamingSettings, Port


class GatewayOptions(NamingSettings):
    port: Port = Field(8000, description="The HTTP port.")
    api_key: CommaList = Field(
        [], repr=False, description="Keys that clients may present. By default, none is needed."
    )
    tenants: Path | None = Field(
        None, description="A YAML or JSON file of tenants and their keys, read again on a change."
    )
    ssl_certfile: Path | None = Field(
        None, description="Serve HTTPS with this certificate, which is read again on a change."
    )
    ssl_keyfile: Path | None = Field(None, description="Its key, if that is a file of its own.")
    ssl_ca_certs: Path | None = Field(None, description="The authorities of clients' certificates.")
    ssl_cert_reqs: int = Field(
        0,
        ge=0,
        le=2,
        description="A client's certificate is ignored (0), optional (1) or needed (2).",
    )
    ssl_ciphers: str | None = Field(None, description="OpenSSL's list of ciphers, for TLS 1.2.")
    allowed_origins: CommaList = Field(
        [], description="Origins, or *, whose web pages may call the API (CORS)."
    )
    reasoning_parser: str = Field(
        "auto", description="How thoughts are marked: auto, none, kimi (Kimi-VL), kimi_k2 or qwen3."
    )
    chat_template: str | None = Field(
        None, description="A Jinja file, or a template itself, in place of the checkpoint's."
    )
    default_chat_template_kwargs: JsonObject = Field(
        {}, description="Defaults for a request's chat_template_kwargs."
    )
    mm_processor_kwargs: JsonObject = Field(
        {}, description="Defaults for a request's mm_processor_kwargs."
    )
    generation_config: str = Field(
        "auto",
        description="Where sampling defaults come from: auto (the checkpoint), vllm (nowhere), "
        "or a folder with a generation_config.json.",
    )
    override_generation_config: JsonObject = Field(
        {}, description="Changes to those defaults. Its max_new_tokens limits every answer."
    )
    max_body_bytes: Bytes = Field(ByteSize(128 * MIB), description="The largest request body.")
    max_json_depth: int = Field(64, gt=0, le=200, description="The deepest nesting in a body.")
    max_images: int = Field(256, ge=0, description="The most images in one request.")
    max_videos: int = Field(8, ge=0, description="The most videos in one request.")
    max_decoder_prefill_tokens: int = Field(
        512,
        gt=0,
        description="With prefillers, a prompt goes to one if its decoder would have to compute "
        "more tokens than this.",
    )
    max_requests: int = Field(
        1024, gt=0, description="Requests that a gateway serves at once before it refuses more."
    )
    max_connections: int | None = Field(
        None,
        gt=0,
        description="Open connections; the longest idle makes room for a new one. "
        "By default 1024 more than twice --max-requests.",
    )
    max_held_bytes: Bytes = Field(
        ByteSize(2 * GIB),
        description="Bodies, replies and inline embeddings that a gateway holds before it refuses "
        "more.",
    )
    client_timeout: float = Field(
        120, gt=0, description="Seconds that a client gets for its headers, its body or an event."
    )
    sse_keep_alive_interval: float = Field(
        15, ge=0, description="Seconds of silence after which a stream gets a comment; 0 for never."
    )


class GatewaySettings(GatewayOptions):
    preprocessor_peers: CommaList = Field(
        ["127.0.0.1:8001"], description=f"The preprocessors: {PEER_FORMS}"
    )
    decoder_peers: CommaList = Field(["127.0.0.1:8003"], description=f"The decoders: {PEER_FORMS}")
    prefiller_peers: CommaList = Field([], description=f"The prefillers, if any: {PEER_FORMS}")
    merge_metrics: CommaList = Field(
        [], description="Other services' metrics to show in /metrics: SERVICE=HOST:PORT."
    )
