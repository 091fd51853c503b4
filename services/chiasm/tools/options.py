"""Arguments and flags that several tools take."""

from typing import Annotated, Any

from pydantic import ValidationError
from typer import Argument, Option

from chiasm.encoder.settings import EncoderOptions
from chiasm.runtime.errors import StartupError

LOCAL_URL = "http://127.0.0.1:8000"
REVISION_HELP = "Branch, tag or commit of the model on the hub."
DETAIL_HELP = "Detail at which images are sent: low or auto."


def _first_key(keys: str) -> str:
    return keys.split(",")[0].strip()


Model = Annotated[str, Argument(help="Hugging Face id or local folder of the model.")]
Revision = Annotated[str | None, Option(help=REVISION_HELP)]
EncoderImpl = Annotated[
    str | None, Option(help="Whose towers encode media: auto, native (Chiasm's) or vllm.")
]
TrustRemoteCode = Annotated[
    bool | None,
    Option(help="Run the checkpoint's own code. A hub id needs a commit as --revision."),
]
ServedName = Annotated[
    str, Option(help="Name of the model to ask. Defaults to the first that the server lists.")
]
ApiKey = Annotated[
    str,
    Option(
        envvar="CHIASM_API_KEY",
        callback=_first_key,
        help="API key to send. Of a list with commas, the first is used.",
    ),
]


def encoder_options(model: str, **flags: Any) -> EncoderOptions:
    """A flag that is None is left to its CHIASM_* variable."""
    try:
        return EncoderOptions(model=model, **{k: v for k, v in flags.items() if v is not None})
    except ValidationError as error:
        first = error.errors()[0]
        raise StartupError(f"--{str(first['loc'][0]).replace('_', '-')}: {first['msg']}") from None
