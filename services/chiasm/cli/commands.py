"""The commands. Each imports only what it needs, when it runs."""

import math
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from chiasm import __version__
from chiasm.cli.flags import settings_command
from chiasm.cli.settings import DecoderCommandSettings
from chiasm.encoder.settings import EncoderSettings
from chiasm.gateway.settings import GatewaySettings
from chiasm.preprocessor.settings import PreprocessorSettings
from chiasm.runtime.errors import StartupError
from chiasm.runtime.host.imports import large_import
from chiasm.runtime.host.installation import require_engine, require_torch
from chiasm.runtime.host.nvidia import require_driver
from chiasm.runtime.process import run_service
from chiasm.tools.launcher.gpus import usable_gpus
from chiasm.tools.launcher.settings import ServeSettings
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
        False, "--version", callback=_print_version, is_eager=True, help="This prints the version."
    ),
) -> None:
    """Serve vision-language models. Every flag of a service is also a CHIASM_* variable."""


@settings_command(app)
def serve(settings: ServeSettings) -> None:
    """Run every service on this machine."""
    from chiasm.tools.launcher.main import serve

    require_engine(settings.allow_untested_vllm)
    usable_gpus(settings)  # a GPU's fault is named before any download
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
    with large_import():
        from chiasm.encoder.main import run

    run_service("encoder", settings, run)


@settings_command(app)
def decoder(settings: DecoderCommandSettings) -> None:
    """Run the language model on vLLM."""
    from chiasm.decoder.engine.environment import prepare_environment
    from chiasm.decoder.engine.imports import run_first_in_children

    require_engine(settings.allow_untested_vllm)
    prepare_environment(settings)
    run_first_in_children()
    with large_import():
        from chiasm.decoder.main import run

    if settings.with_encoder:
        from chiasm.cli import shared_gpu

        run_service(settings.peer_role, settings, shared_gpu.run)
    else:
        run_service(settings.peer_role, settings, run)


app.add_typer(loadtest.app, name="loadtest")


@app.command()
def ask(
    question: Annotated[
        str, typer.Argument(help="The model is asked this question.")
    ] = "What is in this picture?",
    files: Annotated[
        list[str] | None,
        typer.Argument(help="The question is about these pictures, PDFs, videos, folders or URLs."),
    ] = None,
    image: Annotated[
        list[str] | None,
        typer.Option(
            help="This file is sent as if it were among FILES. With no files, CHIASM_IMAGE names "
            "one, or else a drawing is sent."
        ),
    ] = None,
    detail: Annotated[
        str,
        typer.Option(envvar="CHIASM_DETAIL", help="Images are sent at this detail: low or auto."),
    ] = "auto",
    url: Annotated[
        str, typer.Option(envvar="CHIASM_URL", help="The question goes to the gateway at this URL.")
    ] = LOCAL_URL,
    api_key: Annotated[
        str,
        typer.Option(
            envvar="CHIASM_API_KEY",
            help="Requests carry this API key. If it is a list with commas, the first is used.",
        ),
    ] = "",
    expect: Annotated[
        str,
        typer.Option(
            envvar="CHIASM_EXPECT", help="The command fails unless the answer matches this regex."
        ),
    ] = "",
    max_tokens: Annotated[
        int,
        typer.Option(
            envvar="CHIASM_MAX_TOKENS", help="The answer may have at most this many tokens."
        ),
    ] = 64,
) -> None:
    """Ask a running gateway about pictures, PDFs or clips."""
    from chiasm.tools.ask import ask

    media = [*(image or ()), *(files or ())] or os.environ.get("CHIASM_IMAGE")
    ask(question, media, detail, url, api_key, expect, max_tokens)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def run_batch(
    context: typer.Context,
    source: Annotated[
        Path, typer.Option("-i", "--input-file", help="This file holds one request on each line.")
    ],
    target: Annotated[
        Path,
        typer.Option(
            "-o",
            "--output-file",
            help="Results go to this file. If it exists, the run resumes from it.",
        ),
    ],
    url: Annotated[
        str | None,
        typer.Option(
            help="Requests go to the gateway at this URL. The default is CHIASM_URL, or else "
            f"{LOCAL_URL}."
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            help="The command serves this model for the run, in place of --url. Flags that it "
            "does not know go to chiasm serve."
        ),
    ] = None,
    api_key: Annotated[
        str,
        typer.Option(
            envvar="CHIASM_API_KEY",
            help="Requests carry this API key. If it is a list with commas, the first is used.",
        ),
    ] = "",
    concurrency: Annotated[
        int,
        typer.Option(
            envvar="CHIASM_CONCURRENCY",
            min=1,
            help="The command keeps this many requests open at once.",
        ),
    ] = 64,
    allowed_local_media_path: Annotated[
        list[Path] | None,
        typer.Option(
            help="Lines may also name files below this folder, besides the input's. It may be "
            "given several times."
        ),
    ] = None,
) -> None:
    """Answer a file of requests in OpenAI's batch format. Media may be local paths."""
    from chiasm.tools.batch.main import run_batch

    if model and url:
        raise StartupError("give either --url or --model")
    if context.args and not model:
        raise StartupError(f"{context.args[0]} is not a flag of run-batch without --model")
    server = [model, *context.args] if model else url or os.environ.get("CHIASM_URL", LOCAL_URL)
    first_key = api_key.split(",")[0].strip()
    run_batch(source, target, server, first_key, concurrency, allowed_local_media_path or ())


@app.command()
def check(
    model: Annotated[
        str, typer.Argument(help="This is the model's Hugging Face id, or its folder.")
    ],
    revision: Annotated[
        str | None,
        typer.Option(
            envvar="CHIASM_REVISION", help="The model is read at this hub branch, tag or commit."
        ),
    ] = None,
) -> None:
    """Describe a checkpoint and check every tensor's name and shape, without its weights."""
    from chiasm.tools.check import check

    check(model, revision)


@app.command()
def plan(
    model: Annotated[
        str, typer.Argument(help="This is the model's Hugging Face id, or its folder.")
    ],
    rate: Annotated[
        float, typer.Option(min=0.001, max=1e4, help="The load has this many requests a second.")
    ] = 1,
    images: Annotated[
        float, typer.Option(min=0, max=1e4, help="A request has this many images.")
    ] = 1,
    image_size: Annotated[
        str, typer.Option(help="Images have this size, as WIDTHxHEIGHT.")
    ] = "1280x720",
    detail: Annotated[
        str, typer.Option(help="Images are sent at this detail: low or auto.")
    ] = "auto",
    repeat_share: Annotated[
        float, typer.Option(min=0, max=1, help="This fraction of the images has been seen before.")
    ] = 0,
    prompt_tokens: Annotated[
        int, typer.Option(min=1, help="A request has this many tokens of text.")
    ] = 100,
    output_tokens: Annotated[
        int, typer.Option(min=1, help="An answer has this many tokens.")
    ] = 200,
    goodput: Annotated[
        list[str] | None,
        typer.Option(
            help="The plan must meet these latency limits, in ms: ttft:2000 limits the time to "
            "the first token, and tpot:50 the time per output token."
        ),
    ] = None,
    card: Annotated[
        str,
        typer.Option(
            help="Decoders run on this kind of GPU: L4, A10G, L40S, A100, H20, H100, H200 or "
            "B200. It may also be cpu."
        ),
    ] = "H100",
    encoder_card: Annotated[
        str | None,
        typer.Option(
            help="A separate encoder pool runs on this kind of GPU. It takes the names of --card, "
            "and defaults to that."
        ),
    ] = None,
    cards: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=1000,
            help="The plan uses this many GPUs. By default, as many as the load needs.",
        ),
    ] = None,
    engine_cards: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="One engine spans this many GPUs. By default, the plan picks the best number.",
        ),
    ] = None,
    load_test: Annotated[
        Path | None, typer.Option(help="Costs are taken from this result file of chiasm loadtest.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="The Helm chart's values are written to this file.")
    ] = None,
    revision: Annotated[
        str | None, typer.Option(help="The model is read at this hub branch, tag or commit.")
    ] = None,
) -> None:
    """Say what to deploy for a load, and write the chart's values for it."""
    from chiasm.tools.plan.planner import Hardware
    from chiasm.tools.plan.report import plan, read_card, read_limits, read_size
    from chiasm.tools.plan.sizes import Workload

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
        str | None,
        typer.Argument(help="The vision tower of this model is checked on this machine."),
    ] = None,
    url: Annotated[
        str | None, typer.Option(help="The running gateway at this URL is checked.")
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(
            help="The gateway's answers are compared with those of the OpenAI-compatible server "
            "at this URL."
        ),
    ] = None,
    sight: Annotated[
        bool,
        typer.Option(
            envvar="CHIASM_SIGHT",
            help="With this on, the model must read two drawn signs. Turn it off for random "
            "weights.",
        ),
    ] = True,
    json_file: Annotated[
        Path | None,
        typer.Option("--json", help="The results are saved to this file, as for a bug report."),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=1e-9,
            help="Log-probabilities may differ on average by this much. The default depends on "
            "the dtype.",
        ),
    ] = None,
    api_key: Annotated[
        str,
        typer.Option(
            envvar="CHIASM_API_KEY",
            help="Requests carry this API key. If it is a list with commas, the first is used.",
        ),
    ] = "",
    against_api_key: Annotated[
        str,
        typer.Option(
            envvar="CHIASM_AGAINST_API_KEY", help="Requests to --against carry this API key."
        ),
    ] = "",
    revision: Annotated[
        str | None, typer.Option(help="The model is read at this hub branch, tag or commit.")
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            help="The vision tower runs in this dtype: auto, float32, bfloat16 or float16."
        ),
    ] = None,
    encoder_device: Annotated[
        str | None,
        typer.Option(
            help="The vision tower runs on this torch device, such as cpu, cuda or cuda:1."
        ),
    ] = None,
    attention_kernel: Annotated[
        str | None,
        typer.Option(
            help="Only this attention kernel is tried: flash-attn-4, flash-attn-3, flash-attn-2, "
            "flash-attn, torch-varlen, cudnn or sdpa. With auto, all are."
        ),
    ] = None,
) -> None:
    """Check that a machine, or a deployment, gives right answers."""
    from chiasm.tools.verify.command import Remote, verify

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
        typer.Argument(
            help="The checkpoint is of this family: kimi-vl, kimi-k2.5, aria, smolvlm, qwen3-vl, "
            "qwen3-vl-moe, qwen3.5 or qwen3.5-moe."
        ),
    ],
    folder: Annotated[
        Path,
        typer.Argument(
            metavar="DIR", help="The checkpoint is written to this new or empty folder."
        ),
    ],
    seed: Annotated[
        int, typer.Option(envvar="CHIASM_SEED", help="This seed decides the random weights.")
    ] = 0,
    int4: Annotated[
        bool,
        typer.Option(
            envvar="CHIASM_INT4",
            help="With this on, experts are packed as int4. Only kimi-k2.5 has that form.",
        ),
    ] = False,
) -> None:
    """Write a small checkpoint of a real architecture, with random weights, for tests."""
    from chiasm.tools.tiny.command import INT4_MODELS, TINY_MODELS
    from chiasm.tools.tiny.writer import write_tiny_model

    if family not in TINY_MODELS:
        raise StartupError(f"there is no family {family}; choose from {', '.join(TINY_MODELS)}")
    make = (INT4_MODELS if int4 else TINY_MODELS).get(family)
    if make is None:
        raise StartupError(f"{family} has no int4 form")
    write_tiny_model(make(), folder, seed)
    print(f"Wrote a tiny {family} to {folder}")


@app.command(hidden=True)
def prepare_release(
    model: Annotated[str, typer.Argument(help="This is the release's model.")],
    secret: Annotated[str, typer.Argument(help="This Secret gets the credentials.")],
    config_map: Annotated[str | None, typer.Option(help="This ConfigMap gets the commit.")] = None,
    revision: Annotated[str | None, typer.Option(help="This branch or tag is resolved.")] = None,
) -> None:
    """The Helm chart runs this once for each installation and upgrade."""
    from chiasm.tools.prepare_release import prepare_release

    prepare_release(secret, config_map, model, revision)


def main() -> None:
    # gRPC's C core would write a line of its own for each peer that closes a connection.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    try:
        app(prog_name="chiasm")
    except StartupError as error:
        sys.exit(f"chiasm: {error}")
