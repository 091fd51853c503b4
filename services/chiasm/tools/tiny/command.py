from collections.abc import Callable

from chiasm.tools.tiny import aria, kimi, qwen, smolvlm
from chiasm.tools.tiny.common import TinyModel

TINY_MODELS: dict[str, Callable[[], TinyModel]] = {
    "kimi-vl": kimi.tiny_vl,
    "kimi-k2.5": kimi.tiny_k25,
    "aria": aria.tiny_aria,
    "smolvlm": smolvlm.tiny_smolvlm,
    "qwen3-vl": qwen.tiny_vl,
    "qwen3-vl-moe": qwen.tiny_vl_moe,
    "qwen3.5": qwen.tiny_hybrid,
    "qwen3.5-moe": qwen.tiny_hybrid_moe,
}
INT4_MODELS = {"kimi-k2.5": kimi.tiny_k25_int4}
