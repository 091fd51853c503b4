"""The families. A new one is a folder beside this file, and a line here."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

from chiasm.errors import StartupError
from chiasm.models.aria.family import load_aria
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.family import Family
from chiasm.models.kimi.family import load_k25, load_vl
from chiasm.models.kimi.markup import K25_THOUGHT, VL_THOUGHT
from chiasm.models.qwen.family import load_qwen
from chiasm.models.qwen.markup import QWEN_THOUGHT
from chiasm.models.smolvlm.family import load_smolvlm

if TYPE_CHECKING:
    from chiasm.models.tiny import TinyModel


@dataclass(frozen=True)
class Registration:
    model_types: tuple[str, ...]  # as in config.json
    load: Callable[[Checkpoint], Family]
    tiny: Callable[[], "TinyModel"]
    tiny_int4: Callable[[], "TinyModel"] | None = None


def _tiny(folder: str, function: str) -> Callable[..., "TinyModel"]:
    """A function of the folder's tiny.py, imported when called: services load no test fixtures."""

    def call(**options: object) -> "TinyModel":
        module = import_module(f"{__package__}.{folder}.tiny")
        model: TinyModel = getattr(module, function)(**options)
        return model

    return call


FAMILIES = {
    "kimi-vl": Registration(("kimi_vl",), load_vl, _tiny("kimi", "tiny_vl")),
    "kimi-k2.5": Registration(
        ("kimi_k25",), load_k25, _tiny("kimi", "tiny_k25"), _tiny("kimi", "tiny_k25_int4")
    ),
    "aria": Registration(("aria",), load_aria, _tiny("aria", "tiny_aria")),
    "smolvlm": Registration(
        ("smolvlm", "idefics3"), load_smolvlm, _tiny("smolvlm", "tiny_smolvlm")
    ),
    "qwen3-vl": Registration(("qwen3_vl",), load_qwen, _tiny("qwen", "tiny_vl")),
    "qwen3-vl-moe": Registration(("qwen3_vl_moe",), load_qwen, _tiny("qwen", "tiny_vl_moe")),
    "qwen3.5": Registration(("qwen3_5",), load_qwen, _tiny("qwen", "tiny_hybrid")),
    "qwen3.5-moe": Registration(("qwen3_5_moe",), load_qwen, _tiny("qwen", "tiny_hybrid_moe")),
}
# By the names that --reasoning-parser takes, which are vLLM's.
THOUGHT_FORMATS = {"kimi": VL_THOUGHT, "kimi_k2": K25_THOUGHT, "qwen3": QWEN_THOUGHT}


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
    served = ", ".join(kind for family in FAMILIES.values() for kind in family.model_types)
    raise StartupError(f"{checkpoint.name} has the model_type {model_type}; Chiasm serves {served}")
