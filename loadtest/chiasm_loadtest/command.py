"""`chiasm loadtest`"""

import asyncio
import json
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from chiasm_loadtest.plan import LoadSpec, LoadTestError, Scenario

IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".png",
    ".webp",
    ".gif",
    ".tif",
    ".tiff",
    ".bmp",
    ".avif",
    ".heic",
)
EXIT_MISSED, EXIT_NOT_RUN = 1, 2

app = typer.Typer(invoke_without_command=True)


def _option(variable: str, help: str, **more: Any) -> Any:
    return typer.Option(envvar=f"CHIASM_{variable}", help=help, **more)


def _count(variable: str, help: str, least: int = 1) -> Any:
    default = f"{getattr(LoadSpec, variable.lower())}, or the scenario's"
    return _option(variable, help, min=least, show_default=default)


Html = Annotated[Path | None, _option("HTML", "File for a report with plots.", dir_okay=False)]


@app.callback()
def loadtest(
    context: typer.Context,
    url: Annotated[str, _option("URL", "URL of the server.")] = "http://127.0.0.1:8000",
    model: Annotated[
        str | None,
        _option(
            "MODEL",
            "Model to ask, or several with their weights, as in chat=3,ocr=1. Defaults to the "
            "first that the server lists.",
        ),
    ] = None,
    api_key: Annotated[
        str, _option("API_KEY", "API key to send. Of a list with commas, the first is used.")
    ] = "",
    scenario: Annotated[
        Scenario, _option("SCENARIO", f"What to send: {', '.join(Scenario)}. See docs/loadtest.md.")
    ] = Scenario.NEW_IMAGES,
    requests: Annotated[int | None, _count("REQUESTS", "Number of requests.")] = None,
    concurrency: Annotated[int | None, _count("CONCURRENCY", "Requests open at once.")] = None,
    rate: Annotated[
        float | None,
        _option(
            "RATE", "Requests a second (Poisson), in place of --concurrency.", min=0.001, max=1e6
        ),
    ] = None,
    sweep: Annotated[
        bool, _option("SWEEP", "Search for the highest rate that meets --goodput.")
    ] = False,
    sweep_steps: Annotated[int, _option("SWEEP_STEPS", "Rates that a sweep tries.", min=1)] = 8,
    goodput: Annotated[
        list[str] | None,
        _option(
            "GOODPUT",
            "Latency limits in ms, such as ttft:500. The names are ttft (time to first token), "
            "tpot (time per output token), itl (gap between tokens) and e2el (end to end).",
        ),
    ] = None,
    attainment: Annotated[
        float,
        _option("ATTAINMENT", "Fraction of the requests that must meet --goodput.", min=0, max=1),
    ] = LoadSpec.attainment,
    turns: Annotated[int | None, _count("TURNS", "Requests in a conversation.")] = None,
    stored: Annotated[
        bool, _option("STORED", "Send each turn alone to /v1/responses, after the stored one.")
    ] = False,
    truncate: Annotated[
        bool, _option("TRUNCATE", "Keep every screenshot, and let the server drop old turns.")
    ] = False,
    images: Annotated[int | None, _count("IMAGES", "Images or videos in a request.")] = None,
    image_size: Annotated[
        str | None,
        _option(
            "IMAGE_SIZE",
            "Size of the images, as WIDTHxHEIGHT.",
            show_default="1280x720, or the scenario's",
        ),
    ] = None,
    detail: Annotated[
        str, _option("DETAIL", "Detail at which images are sent: low or auto.")
    ] = LoadSpec.detail,
    repeat_share: Annotated[
        float,
        _option(
            "REPEAT_SHARE", "Fraction of images that the repeats scenario resends.", min=0, max=1
        ),
    ] = LoadSpec.repeat_share,
    folder: Annotated[
        Path | None, _option("FOLDER", "Folder of images to send.", exists=True, file_okay=False)
    ] = None,
    output_tokens: Annotated[int | None, _count("OUTPUT_TOKENS", "Tokens in every answer.")] = None,
    retries: Annotated[
        int | None, _count("RETRIES", "Retries of a request after a 429 or a 503.", least=0)
    ] = None,
    extra_body: Annotated[
        str, _option("EXTRA_BODY", "JSON fields to add to every request. A null removes a field.")
    ] = "{}",
    seed: Annotated[
        int, _option("SEED", "Seed of the requests. A run with the same one hits the cache.")
    ] = 0,
    timeout: Annotated[
        float, _option("TIMEOUT", "Seconds after which a request fails.", min=0.001)
    ] = 600,
    wait: Annotated[float, _option("WAIT", "Seconds to wait for the server to start.", min=0)] = 0,
    metrics_url: Annotated[
        list[str] | None,
        _option("METRICS_URL", "Metrics pages with the services' memory. Defaults to URL/metrics."),
    ] = None,
    output: Annotated[
        Path | None, _option("OUTPUT", "File for the results, as JSON.", dir_okay=False)
    ] = None,
    html: Html = None,
) -> None:
    """Measure an OpenAI-compatible server under load.

    Exits with 1 if it missed the limits or, without limits, if any request failed.
    """
    if context.invoked_subcommand:
        return
    from chiasm_loadtest import report, results
    from chiasm_loadtest.run import Server
    from chiasm_loadtest.sweep import sweep as search

    async def measure(plan: LoadSpec) -> dict[str, Any]:
        root = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        async with Server.reach(
            root, model, api_key.split(",")[0].strip(), timeout, wait
        ) as server:
            server.metrics_urls = metrics_url or [f"{root}/metrics"]
            _stop_on_first_signal(server.stop)
            return await (search(server, plan, sweep_steps) if sweep else server.measure(plan))

    with _explaining_errors():
        if sweep and not goodput:
            raise LoadTestError("--sweep needs limits, such as --goodput ttft:2000")
        for path in (output, html):
            if path and not path.parent.is_dir():
                raise LoadTestError(f"there is no folder {path.parent}")
        plan = LoadSpec.of(
            Scenario.FOLDER if folder else scenario,
            seed=seed,
            requests=requests,
            concurrency=concurrency,
            rate=rate,
            turns=turns,
            stored=stored,
            truncate=truncate,
            images=images,
            image_size=None if image_size is None else _size(image_size),
            detail=detail,
            repeat_share=repeat_share,
            files=_files(scenario, folder),
            output_tokens=output_tokens,
            retries=retries,
            extra_body=_fields(extra_body),
            limits_ms=_limits(goodput or []),
            attainment=attainment,
        )
        _allow_many_connections()
        result = asyncio.run(measure(plan))
        report.show({"result": result})
        if output:
            results.write(output, result)
        if html:
            report.write_html(html, {"result": result})
    raise typer.Exit(0 if result["passed"] else EXIT_MISSED)


@app.command()
def compare(
    files: Annotated[list[Path], typer.Argument(help="Result files that --output wrote.")],
    html: Html = None,
) -> None:
    """Show results side by side, with ratios to the first."""
    from chiasm_loadtest import report, results

    with _explaining_errors():
        distinct = len({path.stem for path in files}) == len(files)
        named = {path.stem if distinct else str(path): results.read(path) for path in files}
        report.show(named)
        if html:
            report.write_html(html, named)


@contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except (LoadTestError, OSError) as error:
        print(f"chiasm: {error}", file=sys.stderr)
        raise typer.Exit(EXIT_NOT_RUN) from None


def _size(text: str) -> tuple[int, int]:
    if not (size := re.fullmatch(r"([1-9]\d{0,3})[xX]([1-9]\d{0,3})", text)):
        raise LoadTestError("--image-size must look like 1280x720")
    return int(size[1]), int(size[2])


def _files(scenario: Scenario, folder: Path | None) -> tuple[Path, ...]:
    if folder is None and scenario != Scenario.FOLDER:
        return ()
    if folder is None or scenario not in (Scenario.FOLDER, LoadSpec.scenario):
        raise LoadTestError("--folder and --scenario folder go together")
    named = (path for path in folder.rglob("[!.]*") if path.suffix.lower() in IMAGE_SUFFIXES)
    if not (files := tuple(sorted(filter(Path.is_file, named)))):
        raise LoadTestError(f"{folder} holds no images")
    return files


def _fields(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise LoadTestError("--extra-body must be a JSON object") from None


def _limits(texts: list[str]) -> dict[str, float]:
    limits = {}
    for text in " ".join(texts).replace(",", " ").split():
        if not (limit := re.fullmatch(r"(ttft|tpot|itl|e2el)[:=](\d+(?:\.\d+)?)", text)):
            raise LoadTestError(
                f"--goodput {text} must be ttft, tpot, itl or e2el, a colon, and ms"
            )
        limits[limit[1]] = float(limit[2])
    return limits


def _stop_on_first_signal(stop: asyncio.Event) -> None:
    loop, numbers = asyncio.get_running_loop(), (signal.SIGINT, signal.SIGTERM)

    def on_signal() -> None:
        print("Finishing the open requests. Press Ctrl-C again to give up.", file=sys.stderr)
        stop.set()
        for number in numbers:
            loop.remove_signal_handler(number)

    for number in numbers:
        loop.add_signal_handler(number, on_signal)


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 files would show up as the server's failures."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10240 if hard == resource.RLIM_INFINITY else min(10240, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
