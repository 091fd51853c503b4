"""Turns a `vllm serve` command line into ours: our flags in our spelling, the rest the engine's."""

import json
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_origin

import yaml

from chiasm.decoder.engine.vllm_flags import SEVERAL, Flag, read_flags, without_unneeded
from chiasm.runtime.errors import StartupError
from chiasm.runtime.settings import Settings

MEDIA_LIMITS = {"image": "--max-images", "video": "--max-videos", "audio": "--max-audios"}


def translate(words: Sequence[str], kind: type[Settings], *, several: bool = False) -> list[str]:
    """With `several`, more than one MODEL may be given, next to each other."""
    own = {name.replace("_", "-"): field.annotation for name, field in kind.model_fields.items()}
    # A list flag takes several words only once MODEL is given, or it would swallow MODEL.
    model_first = any(not word.startswith("-") for word in words[:1]) or "--model" in words
    counts = {"help": 0, "config": 1, "language-model-only": 0}
    for name, annotation in own.items():
        is_list = get_origin(annotation) is list and (model_first or name == "lora-modules")
        counts[name] = SEVERAL if is_list else int(annotation is not bool)
    flags, result = read_flags([word for word in words if word != "--"], counts)
    flags = _with_config(flags, counts)
    if len(result) > 1 and not (several and shlex.join(result) in shlex.join(words)):
        raise StartupError(f"{' and '.join(result)} each stand where MODEL does")

    objects: dict[str, Any] = {}
    rest = []
    for flag in flags:
        if get_origin(own.get(flag.name)) is dict and isinstance(flag.value, dict):
            objects[flag.name] = _merged(objects.get(flag.name), flag.value)
        elif (ours := _as_ours(flag, own)) is not None:
            result += ours
        else:
            rest.append(flag)
    result += [f"--{name}={json.dumps(value)}" for name, value in objects.items()]
    if "engine-args" not in own:  # no engine here, so Typer reports the unknown flags
        # Certificates always reload.
        rest = [flag for flag in rest if flag.name != "enable-ssl-refresh"]
        return result + [word for flag in rest for word in flag.words]
    if for_engine := [word for flag in without_unneeded(rest) for word in flag.words]:
        given = [flag.values[0] for flag in flags if flag.name == "engine-args" and flag.values]
        quoted = given[-1] if given else os.environ.get("CHIASM_ENGINE_ARGS", "")
        result.append(f"--engine-args={quoted} {shlex.join(for_engine)}")
    return result


def _as_ours(flag: Flag, own: Mapping[str, Any]) -> list[str] | None:
    """The flag in Chiasm's spelling, or None if it is not one of Chiasm's."""
    name = flag.name
    if name == "help" or own.get(name.removeprefix("no-")) is bool:
        return [f"--{name}={value}" for value in flag.values] or [f"--{name}"]
    if name == "language-model-only" and "max-images" in own:
        return [f"{limit}=0" for limit in MEDIA_LIMITS.values()]
    if name == "limit-mm-per-prompt" and "max-images" in own:
        return _media_limits(flag.value)
    if name not in own or flag.key or (name == "max-model-len" and flag.value in (-1, "auto")):
        return None
    if not flag.values:
        raise StartupError(f"--{name} needs a value")
    values = list(flag.values)
    if name == "allowed-origins" and isinstance(flag.value, list):
        values = flag.value
    elif name == "lora-modules":
        values = list(map(_adapter, values))
    elif name == "log-level":
        values = [value.lower() for value in values]
    return [f"--{name}={value}" for value in values]


def _media_limits(limits: Any) -> list[str] | None:
    """--limit-mm-per-prompt as Chiasm's flags. None if it has no such form, in which case the
    engine's parser refuses it."""
    if not isinstance(limits, dict):
        return None
    # vLLM also takes {"count": N, "width": ...}, whose sizes only steer its memory profiling.
    counts = {k: v.get("count") if isinstance(v, dict) else v for k, v in limits.items()}
    if any(count and kind not in MEDIA_LIMITS for kind, count in counts.items()):
        return None
    given = {kind: counts[kind] for kind in MEDIA_LIMITS if counts.get(kind) is not None}
    return [f"{MEDIA_LIMITS[kind]}={count}" for kind, count in given.items()]


def _adapter(spec: str) -> str:
    if not spec.startswith("{"):
        return spec
    try:
        fields = json.loads(spec)
        return f"{fields['name']}={fields['path']}"
    except (ValueError, KeyError):
        raise StartupError(f"--lora-modules: {spec} is not JSON with a name and a path") from None


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def _with_config(flags: list[Flag], counts: dict[str, int]) -> list[Flag]:
    """Adds the flags of the YAML file that --config names. The command line wins over them."""
    typed = [flag for flag in flags if flag.name != "config"]
    overridden = {flag.name.removeprefix("no-") for flag in typed if not flag.key}
    saved = [
        flag
        for path in (value for flag in flags if flag.name == "config" for value in flag.values)
        for words in _config_words(path)
        for flag in read_flags(words, counts | {words[0][2:]: len(words) - 1})[0]
    ]
    return [flag for flag in saved if flag.name.removeprefix("no-") not in overridden] + typed


def _config_words(path: str) -> Iterator[list[str]]:
    try:
        content = yaml.safe_load(Path(path).read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise StartupError(f"--config: cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"--config: {path} must hold flags and their values, as `name: value`")
    return flag_words(content)


def flag_words(content: Mapping[Any, Any]) -> Iterator[list[str]]:
    """The words of each flag that a file gives as `name: value`."""
    for key, value in content.items():
        name = str(key).replace("_", "-")
        if value is True:
            yield [f"--{name}"]
        elif value is False:
            if not name.startswith("disable-"):  # --disable-* is off by default, and may lack --no-
                yield [f"--no-{name}"]
        elif value not in (None, []):
            items = value if isinstance(value, list) else [value]
            yield [f"--{name}", *(json.dumps(i) if isinstance(i, dict) else str(i) for i in items)]
