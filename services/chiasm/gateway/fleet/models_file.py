"""The file of --models, which `chiasm serve` and a gateway both read."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from chiasm.gateway.settings import MODEL_SETTINGS, PEER_SETTINGS, GatewayOptions, GatewaySettings
from chiasm.runtime.yaml_files import parse_yaml

SomeOptions = TypeVar("SomeOptions", bound=GatewayOptions)

MAX_MODELS = 1000
# These say which model is meant, so they cannot be defaults for several.
OF_ONE_MODEL = ("model", "revision", "served_model_name", "lora_modules", *PEER_SETTINGS)


class Entry(BaseModel):
    """One model as written. Its further keys are flags."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str = Field(min_length=1)
    id: str | None = Field(None, pattern=r"^[!-~]{1,63}$")
    weight: float = Field(1, ge=0)
    # Declared, so that a name which YAML reads as a number is refused, and not changed.
    revision: str | None = None
    served_model_name: list[str] = []

    @model_validator(mode="before")
    @classmethod
    def _usual_spelling(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        fields = {str(key).replace("-", "_"): item for key, item in value.items()}
        if len(fields) < len(value):
            raise ValueError("it has a flag twice, with - and with _")
        if isinstance(name := fields.get("served_model_name"), str):
            fields["served_model_name"] = [name]
        return {key: item for key, item in fields.items() if item is not None}

    @property
    def flags(self) -> dict[str, Any]:
        return self.model_dump(exclude={"id", "weight"}, exclude_unset=True)


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    models: list[Entry] = Field(min_length=1, max_length=MAX_MODELS)


@dataclass(frozen=True)
class Listed(Generic[SomeOptions]):
    """A variant that is to be served: one set of weights and settings, with pools of its own."""

    settings: SomeOptions
    id: str = "default"  # in metrics and in system_fingerprint
    weight: float = 1  # its share among the variants that have the same name

    @property
    def names(self) -> list[str]:
        return self.settings.served_model_name or [self.settings.model]


def read_entries(file: bytes) -> list[Entry]:
    return parse_yaml(file, _File).models


def gateway_models(file: bytes, defaults: GatewaySettings) -> list[Listed[GatewaySettings]]:
    """Parses a gateway's file. Raises ValueError."""
    entries = read_entries(file)
    for entry in entries:
        if not entry.flags.get("decoder_peers"):
            raise ValueError(f"{entry.model} needs decoder_peers")
    no_peers: dict[str, Any] = {"preprocessor_peers": []}
    flags = [no_peers | entry.flags for entry in entries]
    own = (*MODEL_SETTINGS, *PEER_SETTINGS, "model_from_peers")
    return list_models(entries, flags, defaults, own)


def list_models(
    entries: Sequence[Entry],
    flags: Sequence[Mapping[str, Any]],
    defaults: SomeOptions,
    allowed: Collection[str],
) -> list[Listed[SomeOptions]]:
    """Each entry with its flags on top of `defaults`. Raises ValueError."""
    given = {name: getattr(defaults, name) for name in defaults.model_fields_set}
    for name in given.keys() & OF_ONE_MODEL:
        flag = "MODEL" if name == "model" else f"--{name.replace('_', '-')}"
        raise ValueError(f"{flag} is of one model, so put it in that model's entry in the file")
    listed = []
    for entry, own in zip(entries, flags, strict=True):
        for name in own.keys() - allowed:
            is_flag = name in type(defaults).model_fields
            why = "holds for all models; give it as a flag" if is_flag else "is no flag here"
            raise ValueError(f"{entry.model}: {name} {why}")
        try:
            settings = type(defaults)(**given | dict(own))
        except ValidationError as error:
            first = error.errors()[0]
            raise ValueError(f"{entry.model}: {first['loc'][0]}: {first['msg']}") from None
        listed.append(Listed(settings, entry.id or _usual_id(entry), entry.weight))
    for name, count in Counter(variant.id for variant in listed).items():
        if count > 1:
            raise ValueError(f"two models have the id {name}; give each its own `id:` in --models")
    return listed


def _usual_id(entry: Entry) -> str:
    """The last part of the model's name, and the start of its revision."""
    words = [entry.model.rstrip("/").rpartition("/")[2][:50], (entry.revision or "")[:12]]
    return re.sub(r"[^!-~]", "_", "@".join(filter(None, words)))
