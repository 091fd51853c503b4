import os
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from chiasm.runtime.errors import StartupError
from chiasm.tools.batch.main import run_batch
from chiasm.tools.options import LOCAL_URL, ApiKey


def command(
    context: Context,
    source: Annotated[Path, Option("-i", "--input-file", help="File with a request on each line.")],
    target: Annotated[
        Path, Option("-o", "--output-file", help="File for the results. A run resumes from it.")
    ],
    url: Annotated[
        str | None, Option(help=f"URL of the gateway. Defaults to CHIASM_URL, or else {LOCAL_URL}.")
    ] = None,
    model: Annotated[
        str | None,
        Option(help="Model to serve for the run, in place of --url. Takes chiasm serve's flags."),
    ] = None,
    api_key: ApiKey = "",
    concurrency: Annotated[
        int, Option(envvar="CHIASM_CONCURRENCY", min=1, help="Requests to keep open at once.")
    ] = 64,
    allowed_local_media_path: Annotated[
        list[Path] | None,
        Option(help="Folder whose files lines may name, besides the input's. May be repeated."),
    ] = None,
) -> None:
    """Answer a file of requests in OpenAI's batch format. Media may be local paths."""
    if model and url:
        raise StartupError("give either --url or --model")
    if context.args and not model:
        raise StartupError(f"{context.args[0]} is not a flag of run-batch without --model")
    server = [model, *context.args] if model else url or os.environ.get("CHIASM_URL", LOCAL_URL)
    run_batch(source, target, server, api_key, concurrency, allowed_local_media_path or ())
