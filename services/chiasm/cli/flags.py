"""Makes a command's flags from a settings class, so each setting is declared once."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import typer
from pydantic import ByteSize, ValidationError
from pydantic.fields import FieldInfo
from typer.core import TyperCommand

from chiasm.cli.vllm_args import translate
from chiasm.runtime.errors import StartupError
from chiasm.runtime.settings import Settings

# The headings of --help, by the class that declares a setting. A class that is not listed here
# comes under "General".
HEADINGS = {
    "Settings": "General",
    "GatewayOptions": "API",
    "PreprocessorOptions": "Fetching and preprocessing media",
    "EncoderOptions": "Encoders",
    "DecoderOptions": "Decoders",
    "RoleSettings": "Prefill and decode apart",
    "StorageSettings": "Storage",
    "CacheSettings": "Embedding cache",
}
# Security settings, for which an empty value is an error rather than "off".
GUARDS = ("api_key", "tenants", "ssl_certfile", "peer_tls_dir", "database_url")
ENGINE_NOTE = (
    "Any flag of vLLM's engine may be given as it is, such as --max-num-seqs 64. "
    "--config reads flags from a YAML file."
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return f"CHIASM_{name.upper()}"


def default_text(field: FieldInfo) -> str:
    default = field.default
    if default is None or default == {}:
        return ""
    if isinstance(default, ByteSize):
        return default.human_readable().replace(".0", "")
    return ",".join(default) if isinstance(default, list) else str(default)


def add_settings_command(app: typer.Typer, function: Callable[..., None]) -> None:
    """Registers a function of a settings argument as a command. If it has an argument `others`,
    that gets the MODELs after the first."""
    hints = get_type_hints(function)
    kind: type[Settings] = hints["settings"]
    several = "others" in hints

    def command(model_flag: str | None, others: list[str] | None = None, **flags: Any) -> None:
        flags["model"] = flags["model"] or model_flag
        settings = _build(kind, {k: v for k, v in flags.items() if v not in (None, [], ())})
        if several:
            function(settings, others or [])
        else:
            function(settings)

    parameters = [_parameter(name, field) for name, field in kind.model_fields.items()]
    parameters.append(_keyword("model_flag", str, typer.Option(None, "--model", hidden=True)))
    if several:
        further = typer.Argument(None, metavar="[MODEL]...", help="Further models to serve.")
        parameters.append(_keyword("others", list[str], further))
    # Typer reads a command's flags from its signature, so one is built from the fields.
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command_class = _command_class(kind, several=several)
    app.command(function.__name__, help=function.__doc__, cls=command_class)(command)


def _command_class(kind: type[Settings], *, several: bool) -> type[TyperCommand]:
    class SettingsCommand(TyperCommand):
        def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
            return super().parse_args(ctx, translate(args, kind, several=several))

        def format_options(self, ctx: Any, formatter: Any) -> None:
            groups: dict[str, list[Any]] = {heading: [] for heading in HEADINGS.values()}
            for parameter in self.get_params(ctx):
                if record := parameter.get_help_record(ctx):
                    groups[_heading(kind, parameter.name or "")].append(record)
            for heading, records in groups.items():
                if records:
                    with formatter.section(heading):
                        formatter.write_dl(records)
            if "engine_args" in kind.model_fields:
                formatter.write_paragraph()
                formatter.write_text(ENGINE_NOTE)

    return SettingsCommand


def _heading(kind: type[Settings], name: str) -> str:
    owners = (owner for owner in kind.__mro__[::-1] if name in inspect.get_annotations(owner))
    return HEADINGS.get(next(owners, Settings).__name__, HEADINGS["Settings"])


def _build(kind: type[Settings], flags: dict[str, Any]) -> Settings:
    """Builds the settings. A flag wins over its variable, and the variable over the default."""
    # An unset shell variable or an empty Secret must not open the server to everyone.
    for name in kind.model_fields.keys() & GUARDS:
        value = flags.get(name, os.environ.get(variable(name)))
        if value is not None and not "".join(value).strip(" ,\n"):
            raise StartupError(f"{flag(name)} ({variable(name)}) is set, but empty")
    try:
        return kind(**flags)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        raise StartupError(f"{flag(name)} ({variable(name)}): {first['msg']}") from None


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    """Flags are plain text here, and None when absent. Pydantic converts and checks them."""
    text: dict[str, Any] = {"help": field.description, "show_default": default_text(field) or False}
    if name == "model":
        return _keyword(name, str, typer.Argument(None, **text))
    if field.annotation is bool:
        return _keyword(name, bool, typer.Option(None, **text))
    kind = list[str] if get_origin(field.annotation) is list else str
    return _keyword(name, kind, typer.Option(None, flag(name), metavar=_metavar(field), **text))


def _keyword(name: str, kind: Any, default: Any) -> inspect.Parameter:
    kind = kind | None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)


def _metavar(field: FieldInfo) -> str:
    if get_origin(field.annotation) is dict:
        return "JSON"
    kinds = [field.annotation, *get_args(field.annotation)]
    if choices := [c for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)]:
        # A long list goes in the description.
        return "|".join(choices) if len(choices) < 6 else "NAME"
    names = {ByteSize: "SIZE", int: "N", float: "NUMBER", Path: "PATH"}
    return next((names[kind] for kind in names if kind in kinds), "TEXT")
