"""From a model, a workload and cards to the layouts side by side, and the one to deploy."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.registry import is_tuned, load_native
from chiasm.runtime.errors import StartupError
from chiasm.runtime.settings import GIB
from chiasm.tools.plan import search
from chiasm.tools.plan.cards import Card
from chiasm.tools.plan.search import Sizing
from chiasm.tools.plan.sizes import ImageSizes, LanguageSizes, Workload
from chiasm.tools.plan.speeds import NODE_CARDS, Speeds
from chiasm.tools.plan.topologies import System, Topology

ENGINE_SIZES = (1, 2, 4, 8, 16)
LEAST_SEQUENCES = 2  # an engine whose KV cache holds fewer is not considered


@dataclass(frozen=True)
class Hardware:
    card: Card
    encoder_card: Card
    num_cards: int | None = None  # by default, as few as meet the load
    engine_cards: int | None = None  # by default, the best number


@dataclass(frozen=True)
class CapacityPlan:
    budget: float  # the price at which the layouts are compared
    highest: dict[Topology, Sizing | None]  # each layout's highest rate at that price
    advice: Topology | None  # None if no layout reaches the rate at that price
    sizing: Sizing | None  # Chiasm's replicas for the rate, even if the advice is plain vLLM


def make_plan(
    checkpoint: Checkpoint,
    work: Workload,
    hardware: Hardware,
    load_test: Mapping[str, Any] | None = None,
) -> CapacityPlan:
    systems = _systems(checkpoint, work, hardware, load_test)
    if hardware.num_cards:
        budget = round(hardware.num_cards * hardware.card.price, 6)
    elif least := search.cheapest(systems, work.rate):
        budget = least.price
    else:
        raise StartupError(_why_unreachable(systems, work))
    by_layout = {topology: [s for s in systems if s.topology is topology] for topology in Topology}
    highest = {topology: search.quickest(own, budget) for topology, own in by_layout.items()}
    best = search.simplest_good(filter(None, highest.values()), work.rate)
    if best and best.system.topology is not Topology.PLAIN:
        candidates = [best.system]
    else:
        candidates = [system for system in systems if system.topology is not Topology.PLAIN]
    advice = best.system.topology if best else None
    return CapacityPlan(budget, highest, advice, search.cheapest(candidates, work.rate))


def _systems(
    checkpoint: Checkpoint, work: Workload, hardware: Hardware, load_test: Mapping[str, Any] | None
) -> list[System]:
    """Each layout with each size of engine that holds the model."""
    if not is_tuned(checkpoint, "auto"):
        raise StartupError(
            "a plan needs the arithmetic of a model's tower and layers, which is known only for "
            f"the tuned families; size {checkpoint.name} with `chiasm loadtest --sweep`"
        )
    family, card = load_native(checkpoint), hardware.card
    model = LanguageSizes.of(checkpoint, family)
    image = ImageSizes.of(family, work.image_size, work.low_detail)
    tokens = work.text_tokens + work.images * image.tokens + work.output_tokens
    if tokens > model.context:
        raise StartupError(f"a request has {tokens:,.0f} tokens, and the context {model.context:,}")
    usual_sizes = (1,) if card.is_cpu else ENGINE_SIZES
    sizes = [hardware.engine_cards] if hardware.engine_cards else usual_sizes
    heads, systems = family.language.config["num_attention_heads"], []
    for size in (size for size in sizes if heads % min(size, NODE_CARDS) == 0):
        speeds = Speeds.estimate(model, card, hardware.encoder_card, size)
        if load_test:
            speeds = speeds.calibrated(load_test, family, model)
        if card.is_cpu and len(speeds.measured) < 4:
            raise StartupError("--card cpu needs --load-test, from a run with new images")
        for topology in Topology:
            system = System(topology, model, image, work, speeds, card, hardware.encoder_card, size)
            if topology.has_encoder_pool and card.is_cpu:  # all services share the one machine
                continue
            if topology is Topology.SHARED and size > NODE_CARDS:
                continue  # the chart puts no encoder in an engine of several nodes
            if system.most_sequences >= LEAST_SEQUENCES:
                systems.append(system)
        if load_test and systems:  # a load test measures only one size of engine
            break
    if not systems:
        raise StartupError(
            f"no engine of {' or '.join(map(str, sizes))} {card.name} can hold this model's "
            f"{model.weight_bytes / GIB:.0f} GiB and {LEAST_SEQUENCES} requests, "
            f"and share its {heads} heads"
        )
    return systems


def _why_unreachable(systems: list[System], work: Workload) -> str:
    idle = [s.outcome(search.TINY_RATE, dict.fromkeys(s.pools, 1)) for s in systems]
    ttft_s, tpot_s = min(o.ttft_s for o in idle), min(o.tpot_s for o in idle)
    return (
        f"no layout of up to {search.MAX_REPLICAS} replicas meets the limits at this rate; "
        f"a request alone takes about {1000 * ttft_s:,.0f} ms to its first token, "
        f"and {1000 * tpot_s:.1f} ms a token"
    )
