"""The `chiasm` command. Each subcommand imports only what it needs, when it runs."""

import sys

import typer

from chiasm import __version__
from chiasm.cli.flags import settings_command
from chiasm.cli.process import require_extra, run_service
from chiasm.decoder.settings import DecoderSettings
from chiasm.encoder.settings import EncoderSettings
from chiasm.errors import StartupError
from chiasm.gateway.settings import GatewaySettings
from chiasm.launcher.settings import ServeSettings
from chiasm.preprocessor.settings import PreprocessorSettings

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def root(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Print the version."
    ),
) -> None:
    """Serve vision-language models. Every flag is also a CHIASM_* variable."""


@settings_command(app)
def serve(settings: ServeSettings) -> None:
    """Run every service on this machine."""
    from chiasm.launcher.main import serve

    require_extra("torch", "vllm")
    serve(settings)


@settings_command(app)
def gateway(settings: GatewaySettings) -> None:
    """Run the OpenAI-compatible HTTP gateway."""
    from chiasm.gateway.main import run

    run_service("gateway", settings, run)


@settings_command(app)
def preprocessor(settings: PreprocessorSettings) -> None:
    """Run a preprocessor, which fetches media and cuts it into units."""
    from chiasm.preprocessor.main import run

    run_service("preprocessor", settings, run)


@settings_command(app)
def encoder(settings: EncoderSettings) -> None:
    """Run a vision encoder."""
    require_extra("torch")
    from chiasm.encoder.main import run

    run_service("encoder", settings, run)


@settings_command(app)
def decoder(settings: DecoderSettings) -> None:
    """Run the language model on vLLM."""
    from chiasm.decoder.environment import prepare_environment

    require_extra("torch", "vllm")
    prepare_environment(settings)
    from chiasm.decoder.main import run

    run_service("decoder", settings, run)


def main() -> None:
    try:
        app(prog_name="chiasm")
    except StartupError as error:
        sys.exit(f"chiasm: {error}")
