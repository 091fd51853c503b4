"""The families. A new one is a folder beside this file, and a line here."""

from collections.abc import Callable
from dataclasses import dataclass

from chiasm.errors import StartupError
from chiasm.models import aria, kimi, smolvlm
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.family import Family
from chiasm.models.tiny import TinyModel


@dataclass(frozen=True)
class Registration:
    model_types: tuple[str, ...]  # as in config.json
    load: Callable[[Checkpoint], Family]
    tiny: Callable[[], TinyModel]
    tiny_int4: Callable[[], TinyModel] | None = None


FAMILIES = {
    "kimi-vl": Registration(("kimi_vl",), kimi.load_vl, kimi.tiny_vl),
    "kimi-k2.5": Registration(("kimi_k25",), kimi.load_k25, kimi.tiny_k25, kimi.tiny_k25_int4),
    "aria": Registration(("aria",), aria.load, aria.tiny_aria),
    "smolvlm": Registration(("smolvlm", "idefics3"), smolvlm.load, smolvlm.tiny_smolvlm),
}
# By the names that --reasoning-parser takes, which are vLLM's.
THOUGHT_FORMATS = {"kimi": kimi.VL_THOUGHT, "kimi_k2": kimi.K25_THOUGHT}


def load_family(checkpoint: Checkpoint) -> Family:
    model_type = checkpoint.config.get("model_type")
    for registration in FAMILIES.values():
        if model_type in registration.model_types:
            try:
                return registration.load(checkpoint)
            except KeyError as error:
                raise StartupError(
                    f"the configuration of {checkpoint.name} lacks {error}"
                ) from None
            except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
                raise StartupError(
                    f"the configuration of {checkpoint.name} has a bad value: {error}"
                ) from None
    raise StartupError(
        f"{checkpoint.name} has the model_type {model_type}; Chiasm serves {', '.join(FAMILIES)}"
    )
