"""The families. A new one is a folder in native/, and a line here."""

from collections.abc import Callable

from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.family import Family
from chiasm.models.native.aria.family import load_aria
from chiasm.models.native.kimi.family import load_k25, load_vl
from chiasm.models.native.kimi.markup import K25_REASONING, VL_REASONING
from chiasm.models.native.qwen.family import load_qwen
from chiasm.models.native.qwen.markup import QWEN_REASONING
from chiasm.models.native.smolvlm.family import load_smolvlm
from chiasm.runtime.errors import StartupError

# By the model_type in config.json.
LOADERS: dict[str, Callable[[Checkpoint], Family]] = {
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


def load_family(checkpoint: Checkpoint) -> Family:
    model_type = checkpoint.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in LOADERS:
        raise StartupError(
            f"{checkpoint.name} has the model_type {model_type}; Chiasm serves {', '.join(LOADERS)}"
        )
    try:
        return LOADERS[model_type](checkpoint)
    except KeyError as error:
        raise StartupError(f"the configuration of {checkpoint.name} lacks {error}") from None
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise StartupError(
            f"the configuration of {checkpoint.name} has a bad value: {error}"
        ) from None
