from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from chiasm.runtime.errors import StartupError
from chiasm.tools.tiny import aria, kimi, qwen, smolvlm
from chiasm.tools.tiny.common import TinyModel
from chiasm.tools.tiny.writer import write_tiny_model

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


def tiny_model(
    family: Annotated[str, Argument(help=f"Model family: {', '.join(TINY_MODELS)}.")],
    folder: Annotated[Path, Argument(metavar="DIR", help="New or empty folder to write to.")],
    seed: Annotated[int, Option(envvar="CHIASM_SEED", help="Seed of the random weights.")] = 0,
    int4: Annotated[
        bool, Option(envvar="CHIASM_INT4", help="Pack the experts as int4. Only for kimi-k2.5.")
    ] = False,
) -> None:
    """Write a small checkpoint of a real architecture, with random weights, for tests."""
    if family not in TINY_MODELS:
        raise StartupError(f"there is no family {family}; choose from {', '.join(TINY_MODELS)}")
    if int4 and family != "kimi-k2.5":
        raise StartupError(f"{family} has no int4 form")
    write_tiny_model(kimi.tiny_k25_int4() if int4 else TINY_MODELS[family](), folder, seed)
    print(f"Wrote a tiny {family} to {folder}")
