"""Arguments and flags that several tools take."""

from typing import Annotated

from typer import Argument, Option

LOCAL_URL = "http://127.0.0.1:8000"
REVISION_HELP = "Branch, tag or commit of the model on the hub."
DETAIL_HELP = "Detail at which images are sent: low or auto."


def _first_key(keys: str) -> str:
    return keys.split(",")[0].strip()


Model = Annotated[str, Argument(help="Hugging Face id or local folder of the model.")]
Revision = Annotated[str | None, Option(help=REVISION_HELP)]
ApiKey = Annotated[
    str,
    Option(
        envvar="CHIASM_API_KEY",
        callback=_first_key,
        help="API key to send. Of a list with commas, the first is used.",
    ),
]
