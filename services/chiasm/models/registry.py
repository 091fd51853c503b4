"""Finds a checkpoint's family."""

from collections.abc import Callable

from chiasm.errors import StartupError
from chiasm.models import smolvlm
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.family import Family

# By the model_type in config.json.
FAMILIES: dict[str, Callable[[Checkpoint], Family]] = {
    "idefics3": smolvlm.load,
    "smolvlm": smolvlm.load,
}


def load_family(checkpoint: Checkpoint) -> Family:
    model_type = str(checkpoint.config.get("model_type"))
    if model_type not in FAMILIES:
        raise StartupError(
            f"{checkpoint.name} has the model_type {model_type}; "
            f"Chiasm serves {', '.join(sorted(FAMILIES))}"
        )
    try:
        return FAMILIES[model_type](checkpoint)
    except KeyError as error:
        raise StartupError(f"the configuration of {checkpoint.name} lacks {error}") from None
