"""Settings that several services share. Each field is a flag and a CHIASM_* variable."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, ByteSize, Field, SecretStr
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from chiasm.runtime.errors import StartupError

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


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="CHIASM_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    model: str = Field(
        DEFAULT_MODEL, description="This is the model's Hugging Face id, or its folder."
    )
    revision: str | None = Field(
        None, description="The model is read at this hub branch, tag or commit."
    )
    host: str = Field("127.0.0.1", description="The service listens on this address.")
    shutdown_timeout: float = Field(
        60, ge=0, description="Running requests get this many seconds to finish after SIGTERM."
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="Messages below this level are not logged."
    )
    log_format: Literal["json", "text"] = Field(
        "json", description="Log lines are written in this format."
    )
    otlp_traces_endpoint: str | None = Field(
        None,
        description="Traces go to the OpenTelemetry collector at this gRPC URL, such as "
        "http://collector:4317. The standard OTEL_* variables work too.",
    )
    peer_tls_dir: Path | None = Field(
        None,
        description="This folder holds tls.crt, tls.key and ca.crt, for mutual TLS between "
        "the services. They are read again when they change.",
    )
    peer_tls_name: str = Field(
        "chiasm", description="Every service's certificate must hold this DNS name."
    )
    probe_port: Port | None = Field(
        None,
        description="This port answers health checks without TLS. A gateway's /metrics "
        "moves there.",
    )


class NamingSettings(Settings):
    served_model_name: CommaList = Field(
        [], description="The model has these names in the API and in metrics. The default is MODEL."
    )


class WeightlessSettings(Settings):
    model_from_peers: bool = Field(
        False,
        description="With this on, the model's configuration, tokenizer and template come from a "
        "decoder or an encoder that was given the same MODEL and --revision. The service then "
        "needs no hub, token or folder.",
    )


class CacheSettings(Settings):
    redis_url: SecretStr | None = Field(
        None,
        description="Embeddings are cached in the Redis at this URL, standalone or Cluster. It "
        "begins with redis://, rediss:// or unix://, or for Sentinel it is "
        "redis+sentinel://HOST:PORT,HOST:PORT/NAME.",
    )
    redis_password: SecretStr | None = Field(
        None, description="This is Redis's password, if the URL does not hold it."
    )
    redis_timeout: float = Field(
        2, gt=0, description="A Redis call counts as a miss after this many seconds."
    )
    cache_ttl: int = Field(
        3600, gt=0, description="An unused cache entry is kept for this many seconds."
    )
    cache_max_entry_bytes: Bytes = Field(
        ByteSize(256 * MIB),
        description="An embedding larger than this, or than a quarter of Redis's maxmemory, is "
        "not cached. It travels over gRPC instead.",
    )


class DeviceSettings(Settings):
    dtype: Annotated[Dtype | Literal["auto"], BeforeValidator(_dtype_name)] = Field(
        "auto",
        description="Weights and embeddings have this dtype: auto, float32, bfloat16 or float16. "
        "Encoders and decoders must agree. With auto, a CPU takes float32, and a GPU takes "
        "bfloat16 if it supports that, or else float16.",
    )
    stall_timeout: float = Field(
        30,
        gt=0,
        description="A service exits, to be restarted, if its engine or tower sits idle for this "
        "many seconds with work unfinished.",
    )
