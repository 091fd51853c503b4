"""Settings that several services share. Each field is a flag and a CHIASM_* variable."""

import json
import re
import socket
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, SecretStr
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from chiasm.runtime.errors import StartupError

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
PEER_FORMS = "HOST:PORT, dns:///NAME:PORT or kubernetes:///SERVICE[.NAMESPACE]:PORT."
# A service sets this variable for its vLLM on a CPU. A user may set it for a stock `vllm serve`.
CPU_OPERATORS = "CHIASM_CPU_OPERATORS"
MIB = 1024**2
GIB = 1024**3
SHARED_ENCODER_FRACTION = 0.1  # of a GPU that an engine is also on
# What neither takes: the CUDA contexts, and the engine's embedding cache, which it does not count.
RESERVED_GPU_FRACTION = 0.08


def engine_fraction(encoders_fraction: float, num_engines: int = 1) -> float:
    """How much of a GPU is left for each engine."""
    left = round((1 - encoders_fraction - RESERVED_GPU_FRACTION) / num_engines, 2)
    if left <= 0:
        raise StartupError(
            "the encoders leave no room on the GPU; lower --encoder-gpu-memory-fraction"
        )
    return left


def _split_commas(value: object) -> object:
    values = [value] if isinstance(value, str) else value
    if not isinstance(values, list):
        return value
    return [item.strip() for text in values for item in str(text).split(",") if item.strip()]


def _parse_json(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


def _with_suffix(value: object) -> object:
    """Reads a number's suffix as vLLM does: 32k is 32,000, and 32K is 32,768."""
    if isinstance(value, str) and (found := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", value)):
        return int(float(found[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[found[2]])
    return value


def _dtype_name(value: object) -> object:
    return {"half": "float16", "float": "float32"}.get(str(value), value)


Dtype: TypeAlias = Literal["float32", "bfloat16", "float16"]
WITH_SUFFIX = BeforeValidator(_with_suffix)
JsonObject: TypeAlias = Annotated[dict[str, Any], NoDecode, BeforeValidator(_parse_json)]
CommaList: TypeAlias = Annotated[list[str], NoDecode, BeforeValidator(_split_commas)]
Bytes: TypeAlias = Annotated[ByteSize, Field(gt=0)]
Port: TypeAlias = Annotated[int, Field(ge=1, le=65535)]


def usable_host(host: str) -> str:
    """The chart asks for :: everywhere, and some kernels are started without IPv6."""
    return "0.0.0.0" if host == "::" and not socket.has_dualstack_ipv6() else host


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="CHIASM_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    model: str = Field(DEFAULT_MODEL, description="Hugging Face id or local folder of the model.")
    revision: str | None = Field(None, description="Branch, tag or commit of the model on the hub.")
    encoder_impl: Literal["auto", "native", "vllm"] = Field(
        "auto",
        description="Whose towers encode media: native (Chiasm's tuned ones), vllm, or auto "
        "(native where there is one). Give every service the same.",
    )
    host: Annotated[str, AfterValidator(usable_host)] = Field(
        "127.0.0.1", description="Address to listen on. :: is every address, of IPv6 and IPv4."
    )
    shutdown_timeout: float = Field(
        60, ge=0, description="Seconds that running requests get to finish after SIGTERM."
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="Lowest level to log."
    )
    log_format: Literal["json", "text"] = Field("json", description="Format of log lines.")
    otlp_traces_endpoint: str | None = Field(
        None,
        description="gRPC URL of an OpenTelemetry collector, such as http://collector:4317. The "
        "standard OTEL_* variables work too.",
    )
    peer_tls_dir: Path | None = Field(
        None,
        description="Folder with tls.crt, tls.key and ca.crt, for mutual TLS between the "
        "services. Reloaded when they change.",
    )
    peer_tls_name: str = Field(
        "chiasm", description="DNS name that every service's certificate must hold."
    )
    probe_port: Port | None = Field(
        None, description="Port for health checks without TLS. A gateway's /metrics moves there."
    )


class NamingSettings(Settings):
    served_model_name: CommaList = Field(
        [], description="Names of the model in the API and in metrics. Defaults to MODEL."
    )


class WeightlessSettings(Settings):
    model_from_peers: bool = Field(
        False,
        description="Get the model's configuration, tokenizer and template from a decoder or an "
        "encoder that has the same MODEL and --revision. Needs no hub, token or folder.",
    )


class CacheSettings(Settings):
    redis_url: SecretStr | None = Field(
        None,
        description="URL of the Redis that caches embeddings: redis://, rediss:// or unix:// for "
        "standalone or Cluster, or redis+sentinel://HOST:PORT,HOST:PORT/NAME.",
    )
    redis_password: SecretStr | None = Field(
        None, description="Redis's password, if the URL has none."
    )
    redis_timeout: float = Field(
        2, gt=0, description="Seconds after which a Redis call counts as a miss."
    )
    cache_ttl: int = Field(3600, gt=0, description="Seconds to keep an unused cache entry.")
    cache_max_entry_bytes: Bytes = Field(
        ByteSize(256 * MIB),
        description="Largest embedding to cache, up to a quarter of Redis's maxmemory. A larger "
        "one travels over gRPC.",
    )


class StorageSettings(Settings):
    storage: bool = Field(
        True, description="Keep files, batches and responses, if there is a place."
    )
    data_dir: Path | None = Field(
        None,
        description="Folder for a SQLite database and the files' bytes. For chiasm serve it "
        "defaults to chiasm in XDG_DATA_HOME, or in ~/.local/share.",
    )
    database_url: SecretStr | None = Field(
        None, description="postgresql:// URL of a database that all gateways share."
    )
    object_store_url: str | None = Field(
        None,
        description="s3://BUCKET/PREFIX for the files' bytes, with the usual AWS_* variables.",
    )
    store_by_default: bool = Field(
        True,
        description="Store a response whose request does not say whether to. For chiasm serve it "
        "is off unless you name the storage.",
    )
    response_days: float = Field(
        30, gt=0, le=36500, description="Days for which a response is stored."
    )
    max_storage_bytes: Bytes = Field(
        ByteSize(20 * GIB), description="Most that a tenant may store, unless it has its own limit."
    )


class MediaSettings(Settings):
    mm_processor_kwargs: JsonObject = Field(
        {},
        description="Defaults for a request's mm_processor_kwargs. With vLLM's towers they are "
        "also its limits, so give encoders and decoders the same.",
    )


class ReasoningSettings(Settings):
    reasoning_parser: str = Field(
        "auto",
        description="Parser that separates reasoning from the answer: auto (the model's own), "
        "none, kimi (for Kimi-VL), kimi_k2 or qwen3. A model without a tuned family takes any of "
        "vLLM's; give it to the decoders too.",
    )


class DeviceSettings(MediaSettings):
    trust_remote_code: bool = Field(
        False,
        description="Let encoders and decoders run the checkpoint's own code. A hub id then needs "
        "a commit as its --revision. The tuned families need no such code.",
    )
    dtype: Annotated[Dtype | Literal["auto"], BeforeValidator(_dtype_name)] = Field(
        "auto",
        description="Type of weights and embeddings: auto, float32, bfloat16 or float16. Encoders "
        "and decoders must agree. auto is float32 on a CPU, and on a GPU bfloat16 if supported, "
        "or else float16.",
    )
    stall_timeout: float = Field(
        30,
        gt=0,
        description="Seconds that an engine or tower may sit idle with unfinished work before the "
        "service exits, to be restarted.",
    )
