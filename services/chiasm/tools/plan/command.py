import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from chiasm.runtime.errors import StartupError
from chiasm.tools.options import DETAIL_HELP, Model, Revision
from chiasm.tools.plan.cards import CARDS, Card
from chiasm.tools.plan.planner import Hardware
from chiasm.tools.plan.report import report_plan
from chiasm.tools.plan.sizes import Workload

CARD_NAMES = ", ".join(card.name for card in CARDS.values())
GOODPUT_HELP = (
    "Latency limits in ms, such as ttft:2000 (time to first token) and tpot:50 (time per output "
    "token)."
)


def plan(
    model: Model,
    rate: Annotated[float, Option(min=0.001, max=1e4, help="Requests a second.")] = 1,
    images: Annotated[float, Option(min=0, max=1e4, help="Images in a request.")] = 1,
    image_size: Annotated[str, Option(help="Size of the images, as WIDTHxHEIGHT.")] = "1280x720",
    detail: Annotated[str, Option(help=DETAIL_HELP)] = "auto",
    repeat_share: Annotated[
        float, Option(min=0, max=1, help="Fraction of the images that were seen before.")
    ] = 0,
    prompt_tokens: Annotated[int, Option(min=1, help="Tokens of text in a request.")] = 100,
    output_tokens: Annotated[int, Option(min=1, help="Tokens in an answer.")] = 200,
    goodput: Annotated[list[str] | None, Option(help=GOODPUT_HELP)] = None,
    card: Annotated[str, Option(help=f"Kind of GPU for decoders: {CARD_NAMES}.")] = "H100",
    encoder_card: Annotated[
        str | None, Option(help="Kind of GPU for a separate encoder pool. Defaults to --card.")
    ] = None,
    cards: Annotated[
        int | None,
        Option(min=1, max=1000, help="Number of GPUs. By default, as many as the load needs."),
    ] = None,
    engine_cards: Annotated[
        int | None, Option(min=1, help="GPUs of one engine. By default, the best number.")
    ] = None,
    load_test: Annotated[
        Path | None, Option(help="Result file of chiasm loadtest to take costs from.")
    ] = None,
    output: Annotated[Path | None, Option(help="File for the Helm chart's values.")] = None,
    revision: Revision = None,
) -> None:
    """Say what to deploy for a load, and write the chart's values for it."""
    if detail not in ("low", "auto", "high"):
        raise StartupError("--detail must be low or auto")
    if math.isnan(rate + images + repeat_share):
        raise StartupError("--rate, --images and --repeat-share must be numbers")
    if engine_cards and engine_cards > 8 and engine_cards % 8:
        raise StartupError("over 8, --engine-cards must be whole nodes of 8")
    lengths = (prompt_tokens, output_tokens, _read_limits(goodput or []))
    work = Workload(rate, images, _read_size(image_size), detail == "low", repeat_share, *lengths)
    hardware = Hardware(_read_card(card), _read_card(encoder_card or card), cards, engine_cards)
    report_plan(model, revision, work, hardware, load_test, output)


def _read_card(name: str) -> Card:
    if name.lower() not in CARDS:
        known = ", ".join(card.name for card in CARDS.values())
        raise StartupError(f"there is no card {name}; choose the nearest of {known}")
    return CARDS[name.lower()]


def _read_size(text: str) -> tuple[int, int]:
    if not (size := re.fullmatch(r"([1-9]\d{0,4})[xX]([1-9]\d{0,4})", text)):
        raise StartupError("--image-size must look like 1280x720")
    return int(size[1]), int(size[2])


def _read_limits(texts: Sequence[str]) -> dict[str, float]:
    limits = {}
    for text in " ".join(texts).replace(",", " ").split():
        if not (limit := re.fullmatch(r"(ttft|tpot)[:=](\d+(?:\.\d+)?)", text)):
            raise StartupError(f"--goodput {text} must be ttft or tpot, a colon, and ms")
        limits[limit[1]] = float(limit[2]) / 1000
    return limits
