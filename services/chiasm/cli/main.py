"""The `chiasm` command."""

import os
import sys
from pkgutil import resolve_name

import typer

from chiasm import __version__
from chiasm.cli.flags import add_settings_command
from chiasm.cli.services import decoder, encoder, gateway, preprocessor, serve
from chiasm.runtime.errors import StartupError

SERVICES = {run.__name__: run for run in (serve, gateway, preprocessor, encoder, decoder)}
# Named and not imported, so that a service loads none of them.
TOOLS = {
    "ask": "chiasm.tools.ask:ask",
    "run-batch": "chiasm.tools.batch.command:command",
    "check": "chiasm.tools.check:check",
    "plan": "chiasm.tools.plan.command:plan",
    "verify": "chiasm.tools.verify.command:verify",
    "tiny-model": "chiasm.tools.tiny.command:tiny_model",
    "prepare-release": "chiasm.tools.prepare_release:prepare_release",
    "loadtest": "chiasm_loadtest.command:app",
}
HIDDEN = {"prepare-release"}
OPEN_ENDED = {"allow_extra_args": True, "ignore_unknown_options": True}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


def _root(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Print the version."
    ),
) -> None:
    """Serve vision-language models. Every flag of a service is also a CHIASM_* variable."""


def build_app(command: str = "") -> typer.Typer:
    """The app with the tool that `command` needs, or with all that are listed if it is unknown."""
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # plain help, since rich's tables cut long flags off
    )
    for service in SERVICES.values():
        add_settings_command(app, service)
    is_known = command in (*SERVICES, *TOOLS, "--version")
    for name in TOOLS:
        if name == command or not (is_known or name in HIDDEN):
            if isinstance(tool := resolve_name(TOOLS[name]), typer.Typer):
                app.add_typer(tool, name=name)
            else:
                app.command(name, context_settings=OPEN_ENDED if name == "run-batch" else {})(tool)
    return app


def main() -> None:
    # gRPC's C core would write a line of its own for each peer that closes a connection.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    try:
        build_app(*sys.argv[1:2])(prog_name="chiasm")
    except StartupError as error:
        sys.exit(f"chiasm: {error}")
