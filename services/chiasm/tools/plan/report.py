"""Prints a plan, and writes the chart's values for it."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from rich.console import Console
from rich.table import Table

from chiasm.models.checkpoint.files import Checkpoint
from chiasm.runtime.errors import StartupError
from chiasm.runtime.settings import GIB, MIB
from chiasm.tools.plan.cards import Card
from chiasm.tools.plan.planner import CapacityPlan, Hardware, make_plan
from chiasm.tools.plan.search import Sizing
from chiasm.tools.plan.sizes import Workload
from chiasm.tools.plan.topologies import Topology
from chiasm.tools.plan.values import GATEWAY_TOKENS_S, chart_values, redis_size
from chiasm_loadtest import results
from chiasm_loadtest.plan import LoadTestError

console = Console(markup=False, highlight=False, soft_wrap=True)


def report_plan(
    model: str,
    revision: str | None,
    work: Workload,
    hardware: Hardware,
    load_test: Path | None,
    output: Path | None,
) -> None:
    if hardware.card.is_cpu != hardware.encoder_card.is_cpu:
        raise StartupError("a plan cannot mix cpu with GPUs")
    try:
        measured = results.read(load_test) if load_test else None
    except (LoadTestError, OSError) as error:
        raise StartupError(str(error)) from None
    made = make_plan(Checkpoint(model, revision), work, hardware, measured)
    console.print(_advice(made, work, hardware), style="bold")
    if measured:
        console.print(
            f"The load test was of {measured['model_id']}, and is taken to be on these cards."
        )
    console.print()
    console.print(_comparison(made, hardware.card))
    if not made.sizing:
        raise StartupError("no number of Chiasm's replicas meets these limits")
    values = chart_values(made.sizing, model, revision)
    topology = _topology_name(made.sizing.system.topology, hardware.card)
    console.print(f"\nChiasm for {work.rate:g} a second, as {topology} (estimated):")
    console.print(_pools(made.sizing, values))
    for line in _expectations(made.sizing):
        console.print(line)
    console.print()
    console.print(_costs(made.sizing))
    if output:
        head = (
            f"# By `chiasm plan`, for {work.rate:g} requests a second on {_cards(made.sizing)}.\n"
        )
        head += "# Add each pool's nodeSelector, and model.cacheClaim.\n"
        if (redis := redis_size(made.sizing)).nodes > 1:
            head += f"# {redis.demand}\n"
        try:
            output.write_text(head + yaml.safe_dump(values, sort_keys=False), encoding="utf-8")
        except OSError as error:
            raise StartupError(f"cannot write {output}: {error.strerror}") from None
    if made.advice is None:
        raise StartupError(f"{_counted(hardware.num_cards, hardware.card)} are too few")


def _advice(made: CapacityPlan, work: Workload, hardware: Hardware) -> str:
    if made.advice is None:
        cards = _counted(hardware.num_cards, hardware.card)
        return f"No layout reaches {work.rate:g} a second on {cards}."
    best = made.highest[made.advice]
    assert best
    if made.advice is Topology.PLAIN:
        return (
            f"Plain vLLM is the better choice for this load, on {_cards(best)}: "
            "no layout of Chiasm's is clearly ahead."
        )
    assert made.sizing
    return (
        f"Deploy Chiasm as {_topology_name(made.advice, hardware.card)}, on {_cards(made.sizing)}."
    )


def _topology_name(topology: Topology, card: Card) -> str:
    return "shared cores" if card.is_cpu and topology is Topology.SHARED else topology


def _counted(count: int | None, card: Card) -> str:
    if card.is_cpu:
        return f"{count} CPU {'machine' if count == 1 else 'machines'}"
    return f"{count} {card.name}"


def _cards(sizing: Sizing) -> str:
    system, replicas = sizing.system, sizing.replicas
    engines = replicas["decoder"] + replicas.get("prefill", 0)
    counts = Counter({system.card: engines * system.engine_cards})
    counts[system.encoder_card] += replicas.get("encoder", 0)
    return " and ".join(_counted(count, card) for card, count in counts.items() if count)


def _comparison(made: CapacityPlan, card: Card) -> Table:
    table = Table(
        "On equal hardware",
        "Highest rate (estimated)",
        "Cards",
        "Budget used",
        "Bottleneck",
        box=None,
    )
    for topology, found in made.highest.items():
        cells = (
            [
                f"{found.rate:.3g} a second",
                _cards(found),
                f"{found.price / made.budget:.0%}",
                found.bottleneck,
            ]
            if found
            else ["none"]
        )
        table.add_row(_topology_name(topology, card), *cells)
    return table


def _pools(sizing: Sizing, values: dict[str, Any]) -> Table:
    system, table = (
        sizing.system,
        Table("Pool", "Replicas", "Each", "Memory", "Utilisation", box=None),
    )
    tokens = sizing.rate * system.work.output_tokens
    used = dict(sizing.outcome.utilisation)
    used["gateway"] = 0.6 * tokens / GATEWAY_TOKENS_S / values["gateway"]["replicas"]
    engine = _counted(system.engine_cards, system.card)
    each = {"encoder": _counted(1, system.encoder_card), "prefill": engine, "decoder": engine}
    cores = values["preprocessor"]["cpu"]
    each["preprocessor"] = "1 core" if cores == 1 else f"{cores} cores"
    for pool in ("gateway", "preprocessor", "encoder", "prefill", "decoder"):
        if own := values.get(pool):
            share = f"{used[pool]:.0%}" if pool in used else "with the decoder"
            table.add_row(
                pool, str(own.get("replicas", 1)), each.get(pool, ""), own["memory"], share
            )
    redis = redis_size(sizing)
    table.add_row(
        "redis", str(redis.nodes), "10 Gbit/s", f"{redis.gib}Gi", f"{redis.utilisation:.0%}"
    )
    return table


def _expectations(sizing: Sizing) -> Iterator[str]:
    outcome = sizing.outcome
    yield (
        f"The bottleneck is the {sizing.bottleneck} pool. "
        f"Estimated: {1000 * outcome.ttft_s:,.0f} ms to the first token for 99% of requests, "
        f"and {1000 * outcome.tpot_s:.1f} ms a token."
    )
    if (redis := redis_size(sizing)).nodes > 1:
        yield redis.demand


def _costs(sizing: Sizing) -> Table:
    system, speeds = sizing.system, sizing.system.speeds
    model, image, tokens = system.model, system.image, system.prompt_tokens
    tower = (
        speeds.encoder_flops if system.topology.has_encoder_pool else speeds.shared_encoder_flops
    )
    seconds = {
        "preprocess": ("An image's preprocessing", image.pixels / speeds.pixel_rate),
        "encode": (
            f"Its encoding, {image.tower_flops / 1e12:.3g} TFLOP",
            image.tower_flops / tower,
        ),
        "prefill": (
            f"Prefill of {tokens:,.0f} tokens",
            model.prefill_flops(tokens) / speeds.engine_flops,
        ),
        "decode": ("A token, alone", speeds.decode_step_s(model, 1, tokens)),
    }
    table = Table("Cost", "", "Source", box=None)
    for stage, (label, value) in seconds.items():
        source = "measured, and scaled" if stage in speeds.measured else "estimated"
        table.add_row(label, f"{1000 * value:,.1f} ms", source)
    scale = 2 if system.card.is_cpu else 1  # the sizes are of bfloat16, and a CPU runs float32
    sizes = {
        "An embedding": f"{scale * image.embedding_bytes / MIB:.1f} MiB",
        "The language model": f"{scale * model.weight_bytes / GIB:.1f} GiB",
        "A token's KV cache": f"{scale * model.kv_bytes / 1024:.1f} KiB",
    }
    for label, size in sizes.items():
        table.add_row(label, size, "estimated from the configuration")
    return table
