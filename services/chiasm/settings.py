"""Settings that several services share. Each field is a flag and a CHIASM_* variable."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, ByteSize, Field, SecretStr
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from chiasm.errors import StartupError
from chiasm.units import Dtype

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
PEER_FORMS = "HOST:PORT, dns:///NAME:PORT or kubernetes:///SERVICE[.NAMESPACE]:PORT."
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
    """As in vLLM: 32k is 32,000, and 32K is 32,768."""
    if isinstance(value, str) and (found := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", value)):
        return int(float(found[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[found[2]])
    return value


def _dtype_name(value: object) -> object:
    return {"half": "float16", "float": "float32"}.get(str(value), value)


WITH_SUFFIX = BeforeValidator(_with_suffix)
JsonObject: TypeAlias = Annotated[dict[str, Any], NoDecode, BeforeValidator(_parse_json)]
CommaList: TypeAlias = Annotated[list[str], NoDecode, BeforeValidator(_split_commas)]
Bytes: TypeAlias = Annotated[ByteSize, Field(gt=0)]
Port: TypeAlias = Annotated[int, Field(ge=1, le=65535)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="CHIASM_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    model: str = Field(DEFAULT_MODEL, description="A Hugging Face model id, or a folder.")
    revision: str | None = Field(None, description="The hub branch, tag or commit.")
    host: str = Field("127.0.0.1", description="The address to listen on.")
    shutdown_timeout: float = Field(
        60, ge=0, description="Seconds that running requests get to finish after SIGTERM."
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="The least severe messages to log."
    )
    log_format: Literal["json", "text"] = Field("json", description="The form of log lines.")
    otlp_traces_endpoint: str | None = Field(
        None, description="An OpenTelemetry collector's gRPC URL, such as http://collector:4317."
    )
    peer_tls_dir: Path | None = Field(
        None,
        description="A folder with tls.crt, tls.key and ca.crt, for mutual TLS between the "
        "services. They are read again when they change.",
    )
    peer_tls_name: str = Field(
        "chiasm", description="The DNS name that every service's certificate must hold."
    )
    probe_port: Port | None = Field(
        None,
        description="A port without TLS, for health checks only. A gateway's /metrics moves there.",
    )


class NamingSettings(Settings):
    served_model_name: CommaList = Field(
        [], description="The model's names in the API and in metrics. By default, MODEL."
    )


class CacheSettings(Settings):
    redis_url: SecretStr | None = Field(
        None,
        description="The embedding cache, standalone or Cluster: redis://, rediss:// or unix://. "
        "Through Sentinel: redis+sentinel://HOST:PORT,HOST:PORT/NAME.",
    )
    redis_password: SecretStr | None = Field(None, description="Its password, if not in the URL.")
    redis_timeout: float = Field(
        2, gt=0, description="Seconds after which a Redis call counts as a miss."
    )
    cache_ttl: int = Field(3600, gt=0, description="Seconds that an unused entry is kept.")
    cache_max_entry_bytes: Bytes = Field(
        ByteSize(256 * MIB),
        description="Larger embeddings travel inline, as do those over a quarter of maxmemory.",
    )


class DeviceSettings(Settings):
    dtype: Annotated[Dtype | Literal["auto"], BeforeValidator(_dtype_name)] = Field(
        "auto",
        description="The dtype of weights and embeddings; encoders and decoders must agree. "
        "auto is float32 on a CPU, and on a GPU bfloat16 where supported, else float16.",
    )
    stall_timeout: float = Field(
        30,
        gt=0,
        description="Seconds that an engine or a tower may sit idle with work unfinished, before "
        "its service exits to be restarted.",
    )
