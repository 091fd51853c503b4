"""The commands. Each imports only what it needs, when it runs."""

import math
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from chiasm import __version__
from chiasm.cli.flags import settings_command
from chiasm.cli.installation import require_engine, require_torch
from chiasm.cli.process import run_service
from chiasm.cli.settings import DecoderCommandSettings
from chiasm.encoder.settings import EncoderSettings
from chiasm.errors import StartupError
from chiasm.gateway.settings import GatewaySettings
from chiasm.launcher.settings import ServeSettings
from chiasm.nvidia import require_driver
from chiasm.preprocessor.settings import PreprocessorSettings
from chiasm_loadtest import command as loadtest

LOCAL_URL = "http://127.0.0.1:8000"

# Plain help, since rich's tables cut long flags off.
app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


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

    require_engine()
    require_driver()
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
    require_torch()
    if settings.encoder_device != "cpu":
        require_driver()
    from chiasm.encoder.main import run

    run_service("encoder", settings, run)


@settings_command(app)
def decoder(settings: DecoderCommandSettings) -> None:
    """Run the language model on vLLM."""
    from chiasm.decoder.environment import prepare_environment

    require_engine()
    require_driver()
    prepare_environment(settings)
    if settings.with_encoder:
        from chiasm.cli import shared_gpu

        run_service(settings.peer_role, settings, shared_gpu.run)
    else:
        from chiasm.decoder.main import run

        run_service(settings.peer_role, settings, run)


app.add_typer(loadtest.app, name="loadtest")


@app.command()
def ask(
    question: Annotated[str, typer.Argument()] = "What is in this picture?",
    files: Annotated[
        list[str] | None, typer.Argument(help="Pictures, PDFs, clips, folders or URLs.")
    ] = None,
    image: Annotated[
        list[str] | None,
        typer.Option(help="The same, as a flag or CHIASM_IMAGE. By default, a drawing."),
    ] = None,
    detail: Annotated[
        str, typer.Option(envvar="CHIASM_DETAIL", help="The images' detail: low or auto.")
    ] = "auto",
    url: Annotated[str, typer.Option(envvar="CHIASM_URL", help="The gateway's URL.")] = LOCAL_URL,
    api_key: Annotated[
        str,
        typer.Option(
            envvar="CHIASM_API_KEY", help="The API key. Of several with commas, the first is used."
        ),
    ] = "",
    expect: Annotated[
        str, typer.Option(envvar="CHIASM_EXPECT", help="Fail unless the answer holds this regex.")
    ] = "",
    max_tokens: Annotated[
        int, typer.Option(envvar="CHIASM_MAX_TOKENS", help="The longest answer.")
    ] = 64,
) -> None:
    """Ask a running gateway about pictures, PDFs or clips."""
    from chiasm.cli.ask import ask

    media = [*(image or ()), *(files or ())] or os.environ.get("CHIASM_IMAGE")
    ask(question, media, detail, url, api_key, expect, max_tokens)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def run_batch(
    context: typer.Context,
    source: Annotated[Path, typer.Option("-i", "--input-file", help="A request on each line.")],
    target: Annotated[
        Path, typer.Option("-o", "--output-file", help="The results. A run resumes from it.")
    ],
    url: Annotated[
        str | None, typer.Option(help=f"A running gateway; by default CHIASM_URL or {LOCAL_URL}.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="Serve this for the run. Other flags go to chiasm serve.")
    ] = None,
    api_key: Annotated[
        str,
        typer.Option(
            envvar="CHIASM_API_KEY", help="The API key. Of several with commas, the first is used."
        ),
    ] = "",
    concurrency: Annotated[
        int, typer.Option(envvar="CHIASM_CONCURRENCY", min=1, help="Requests under way at once.")
    ] = 64,
) -> None:
    """Answer a file of requests in OpenAI's batch format. Media may be local paths."""
    from chiasm.cli.batch.main import run_batch

    if model and url:
        raise StartupError("give either --url or --model")
    if context.args and not model:
        raise StartupError(f"{context.args[0]} is not a flag of run-batch without --model")
    server = [model, *context.args] if model else url or os.environ.get("CHIASM_URL", LOCAL_URL)
    run_batch(source, target, server, api_key.split(",")[0].strip(), concurrency)


@app.command()
def check(
    model: Annotated[str, typer.Argument(help="A Hugging Face model id, or a folder.")],
    revision: Annotated[
        str | None, typer.Option(envvar="CHIASM_REVISION", help="The hub branch, tag or commit.")
    ] = None,
) -> None:
    """Describe a checkpoint and check every tensor's name and shape, without its weights."""
    from chiasm.cli.check import check

    check(model, revision)


@app.command()
def plan(
    model: Annotated[str, typer.Argument(help="A Hugging Face model id, or a folder.")],
    rate: Annotated[float, typer.Option(min=0.001, max=1e4, help="Requests a second.")] = 1,
    images: Annotated[float, typer.Option(min=0, max=1e4, help="Images in a request.")] = 1,
    image_size: Annotated[
        str, typer.Option(help="The images' size, as WIDTHxHEIGHT.")
    ] = "1280x720",
    detail: Annotated[str, typer.Option(help="The images' detail: low or auto.")] = "auto",
    repeat_share: Annotated[
        float, typer.Option(min=0, max=1, help="Of the images, those seen before.")
    ] = 0,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="Tokens of text in a request.")] = 100,
    output_tokens: Annotated[int, typer.Option(min=1, help="Tokens in an answer.")] = 200,
    goodput: Annotated[
        list[str] | None, typer.Option(help="A limit in ms: ttft:2000 or tpot:50.")
    ] = None,
    card: Annotated[str, typer.Option(help="The decoders' kind of GPU, or cpu.")] = "H100",
    encoder_card: Annotated[
        str | None, typer.Option(help="An encoder pool's kind of GPU. By default, the same.")
    ] = None,
    cards: Annotated[
        int | None,
        typer.Option(min=1, max=1000, help="How many GPUs you have. By default, enough."),
    ] = None,
    engine_cards: Annotated[
        int | None, typer.Option(min=1, help="Cards in one engine. By default, the best number.")
    ] = None,
    load_test: Annotated[
        Path | None, typer.Option(help="Take the costs from this result of chiasm loadtest.")
    ] = None,
    output: Annotated[Path | None, typer.Option(help="Write the chart's values here.")] = None,
    revision: Annotated[str | None, typer.Option(help="The hub branch, tag or commit.")] = None,
) -> None:
    """Say what to deploy for a load, and write the chart's values for it."""
    from chiasm.cli.plan import plan, read_card, read_limits, read_size
    from chiasm.planning.planner import Hardware
    from chiasm.planning.sizes import Workload

    if detail not in ("low", "auto", "high"):
        raise StartupError("--detail must be low or auto")
    if math.isnan(rate + images + repeat_share):
        raise StartupError("--rate, --images and --repeat-share must be numbers")
    if engine_cards and engine_cards > 8 and engine_cards % 8:
        raise StartupError("over 8, --engine-cards must be whole nodes of 8")
    lengths = (prompt_tokens, output_tokens, read_limits(goodput or []))
    work = Workload(rate, images, read_size(image_size), detail == "low", repeat_share, *lengths)
    hardware = Hardware(read_card(card), read_card(encoder_card or card), cards, engine_cards)
    plan(model, revision, work, hardware, load_test, output)


@app.command()
def verify(
    model: Annotated[
        str | None, typer.Argument(help="Check this model's tower on this machine.")
    ] = None,
    url: Annotated[str | None, typer.Option(help="Check this running gateway.")] = None,
    against: Annotated[
        str | None, typer.Option(help="Compare the gateway with this OpenAI-compatible server.")
    ] = None,
    sight: Annotated[
        bool, typer.Option(envvar="CHIASM_SIGHT", help="Have the model read a drawn sign.")
    ] = True,
    json_file: Annotated[
        Path | None, typer.Option("--json", help="Save the results here, for a bug report.")
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=1e-9, help="The limit on log-probabilities' differences. By default, the dtype's."
        ),
    ] = None,
    api_key: Annotated[
        str,
        typer.Option(
            envvar="CHIASM_API_KEY", help="The API key. Of several with commas, the first is used."
        ),
    ] = "",
    against_api_key: Annotated[
        str, typer.Option(envvar="CHIASM_AGAINST_API_KEY", help="The other server's key.")
    ] = "",
    revision: Annotated[str | None, typer.Option(help="The hub branch, tag or commit.")] = None,
    dtype: Annotated[str | None, typer.Option(help="The tower's dtype, as for an encoder.")] = None,
    encoder_device: Annotated[
        str | None, typer.Option(help="The tower's device: cpu, cuda or cuda:1.")
    ] = None,
    attention_kernel: Annotated[
        str | None, typer.Option(help="The one attention kernel to try. By default, all.")
    ] = None,
) -> None:
    """Check that a machine, or a deployment, gives right answers."""
    from chiasm.cli.verify import Remote, verify

    tower_flags: dict[str, object] = {
        "revision": revision,
        "dtype": dtype,
        "encoder_device": encoder_device,
        "attention_kernel": attention_kernel,
    }
    remote = Remote(url, api_key, against, against_api_key, sight, tolerance)
    verify(model, tower_flags, remote, json_file)


@app.command()
def tiny_model(
    family: Annotated[
        str,
        typer.Argument(help="kimi-vl, kimi-k2.5, aria, smolvlm, qwen3-vl[-moe] or qwen3.5[-moe]."),
    ],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    seed: Annotated[int, typer.Option(envvar="CHIASM_SEED", help="Picks the weights.")] = 0,
    int4: Annotated[bool, typer.Option(envvar="CHIASM_INT4", help="Pack experts as int4.")] = False,
) -> None:
    """Write a small checkpoint of a real architecture, with random weights, for tests."""
    from chiasm.models.registry import FAMILIES
    from chiasm.models.tiny_writer import write_tiny_model

    if family not in FAMILIES:
        raise StartupError(f"there is no family {family}; choose from {', '.join(FAMILIES)}")
    make = FAMILIES[family].tiny_int4 if int4 else FAMILIES[family].tiny
    if make is None:
        raise StartupError(f"{family} has no int4 form")
    write_tiny_model(make(), folder, seed)
    print(f"Wrote a tiny {family} to {folder}")


def main() -> None:
    # gRPC's C core would write a line of its own for each peer that closes a connection.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    try:
        app(prog_name="chiasm")
    except StartupError as error:
        sys.exit(f"chiasm: {error}")
