"""The models of `chiasm serve`: one, several on its command line, or those of --models."""

from collections.abc import Sequence
from typing import Any, get_origin

from chiasm.cli.vllm_args import flag_words, translate
from chiasm.gateway.fleet.models_file import Entry, Listed, list_models, read_entries
from chiasm.gateway.settings import MODEL_SETTINGS, GatewayOptions
from chiasm.runtime.errors import StartupError
from chiasm.runtime.settings import CacheSettings
from chiasm.tools.launcher.settings import ServeSettings

FIELDS = ServeSettings.model_fields
# There is one gateway and one Redis.
SHARED = {*GatewayOptions.model_fields, *CacheSettings.model_fields, "redis_maxmemory"}
PER_MODEL = (FIELDS.keys() - SHARED) | {*MODEL_SETTINGS}


def models_to_serve(settings: ServeSettings, others: Sequence[str]) -> list[Listed[ServeSettings]]:
    """`others` are the MODELs after the first. The flags are defaults for every model."""
    if not (settings.models or others):
        return [Listed(settings)]
    try:
        if settings.models:
            entries = read_entries(settings.models.read_bytes())
        else:
            entries = [Entry(model=model) for model in (settings.model, *others)]
            settings = settings.model_copy()
            settings.model_fields_set.discard("model")
        flags = [_flags(entry, settings.engine_args) for entry in entries]
        return list_models(entries, flags, settings, PER_MODEL)
    except (OSError, ValueError) as error:
        raise StartupError(f"--models: {error}") from None


def _flags(entry: Entry, engine_args: str) -> dict[str, Any]:
    """An entry's flags, read as on a command line, so that vLLM's own may be among them."""
    given = entry.flags
    given["engine_args"] = f"{engine_args} {given.get('engine_args', '')}".strip()
    if "config" in given:
        raise ValueError(f"{entry.model}: put the flags of config in the entry itself")
    words = [given.pop("model"), *(word for flag in flag_words(given) for word in flag)]
    flags: dict[str, Any] = {"model": entry.model}
    for word in translate(words, ServeSettings)[1:]:
        flag, has_value, value = word.removeprefix("--").partition("=")
        name = flag.replace("-", "_")
        if not has_value:
            flags[name.removeprefix("no_")] = not name.startswith("no_")
        elif name in FIELDS and get_origin(FIELDS[name].annotation) is list:
            flags.setdefault(name, []).append(value)
        else:
            flags[name] = value
    return flags
