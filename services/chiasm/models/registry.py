"""Which path a checkpoint takes: a tuned family's in native/, or the generic one."""

from collections.abc import Callable

from chiasm.models.checkpoint.files import PROFILE, Checkpoint
from chiasm.models.family import Family, NativeFamily
from chiasm.models.generic.profile import load_generic
from chiasm.models.native.aria.family import load_aria
from chiasm.models.native.kimi.family import load_k25, load_vl
from chiasm.models.native.kimi.markup import K25_REASONING, VL_REASONING
from chiasm.models.native.qwen.family import load_qwen
from chiasm.models.native.qwen.markup import QWEN_REASONING
from chiasm.models.native.smolvlm.family import load_smolvlm
from chiasm.runtime.errors import StartupError

# By the model_type in config.json.
LOADERS: dict[str, Callable[[Checkpoint], NativeFamily]] = {
    "kimi_vl": load_vl,
    "kimi_k25": load_k25,
    "aria": load_aria,
    "smolvlm": load_smolvlm,
    "idefics3": load_smolvlm,
    "qwen3_vl": load_qwen,
    "qwen3_vl_moe": load_qwen,
    "qwen3_5": load_qwen,
    "qwen3_5_moe": load_qwen,
}
# By the names that --reasoning-parser takes, which are vLLM's.
REASONING_FORMATS = {"kimi": VL_REASONING, "kimi_k2": K25_REASONING, "qwen3": QWEN_REASONING}


def is_tuned(checkpoint: Checkpoint, encoder_impl: str) -> bool:
    """Whether our own tower encodes for it, under this --encoder-impl."""
    return encoder_impl == "native" or (encoder_impl == "auto" and _has_family(checkpoint))


def load_family(checkpoint: Checkpoint) -> Family:
    """From a tuned family's checkpoint, or from the files that an encoder or a decoder shares."""
    if checkpoint.has(PROFILE):
        return load_generic(checkpoint, known_family(checkpoint))
    return load_native(checkpoint)


def known_family(checkpoint: Checkpoint) -> NativeFamily | None:
    """Even with vLLM's tower, a tuned family keeps its tokenizer, its tools and its reasoning."""
    try:
        return load_native(checkpoint)
    except StartupError:
        return None


def _has_family(checkpoint: Checkpoint) -> bool:
    return str(checkpoint.config.get("model_type")) in LOADERS


def load_native(checkpoint: Checkpoint) -> NativeFamily:
    model_type = str(checkpoint.config.get("model_type"))
    if not _has_family(checkpoint):
        raise StartupError(
            f"{checkpoint.name} has the model_type {model_type}, and Chiasm's own towers are for "
            f"{', '.join(LOADERS)}"
        )
    try:
        return LOADERS[model_type](checkpoint)
    except KeyError as error:
        raise StartupError(f"the configuration of {checkpoint.name} lacks {error}") from None
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise StartupError(
            f"the configuration of {checkpoint.name} has a bad value: {error}"
        ) from None
