"""How quick each stage is: estimated from the cards, or measured by a load test."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from chiasm.models.family import NativeFamily
from chiasm.runtime.errors import StartupError
from chiasm.tools.plan import cards
from chiasm.tools.plan.cards import Card
from chiasm.tools.plan.sizes import ImageSizes, LanguageSizes

PIXEL_RATE = 40e6  # a second, on one core
LAYER_OVERHEAD_S = 80e-6  # in each step, for launches and exchanges
NODE_CARDS = 8
UNKNOWN_SIZES = ("video", "folder")  # scenarios
MOST_AT_ONCE = 2  # in a load test whose steps were not shared


@dataclass(frozen=True)
class Speeds:
    pixel_rate: float  # of one preprocessor core
    encoder_flops: float  # of an encoder on its own card
    shared_encoder_flops: float  # and of one on a decoder's
    engine_flops: float  # of all of an engine's cards
    engine_bandwidth: float
    step_s: float  # that a step takes besides its arithmetic and its reading
    measured: frozenset[str] = frozenset()  # of preprocess, encode, prefill and decode

    @classmethod
    def estimate(cls, model: LanguageSizes, card: Card, encoder_card: Card, size: int) -> "Speeds":
        """`size` is the cards in one engine. A token passes its nodes one after another."""
        efficiency = cards.EXPERT_EFFICIENCY if model.expert_bytes else cards.DENSE_EFFICIENCY
        return cls(
            pixel_rate=PIXEL_RATE,
            encoder_flops=encoder_card.flops * cards.TOWER_EFFICIENCY,
            shared_encoder_flops=card.flops * cards.TOWER_EFFICIENCY,
            engine_flops=size * card.flops * efficiency,
            engine_bandwidth=min(size, NODE_CARDS) * card.bandwidth * cards.BANDWIDTH_EFFICIENCY,
            step_s=model.num_layers * LAYER_OVERHEAD_S,
        )

    def decode_step_s(self, model: LanguageSizes, batch: float, context: float) -> float:
        """For this many sequences. More of them touch more of the experts."""
        experts = model.expert_bytes * (1 - (1 - model.active_share) ** batch)
        states = batch * (context * model.kv_bytes + 2 * model.state_bytes)
        reading_s = (model.dense_bytes + experts + states) / self.engine_bandwidth
        return float(self.step_s + reading_s + batch * model.token_flops / self.engine_flops)

    def calibrated(
        self, result: Mapping[str, Any], family: NativeFamily, model: LanguageSizes
    ) -> "Speeds":
        """With what the load test has measured in place of the estimates."""
        done = [request for request in result["requests"] if not request["failure"]]
        if not any("prefill" in request["server_timing"] for request in done):
            raise StartupError("the load test has no completed request with Chiasm's timings")
        if (at_once := sum(r["e2el_ms"] for r in done) / 1000 / result["duration"]) > MOST_AT_ONCE:
            raise StartupError(
                f"the load test had {at_once:.1f} requests open at once, so their times hold each "
                "other's work; run it with --concurrency 1"
            )
        return self._with_images(result["plan"], done, family)._with_engine(result, done, model)

    def _with_images(
        self, plan: Mapping[str, Any], done: list[Any], family: NativeFamily
    ) -> "Speeds":
        image = ImageSizes.of(family, tuple(plan["image_size"]), plan["detail"] == "low")
        timings = [request["server_timing"] for request in done]
        fresh = [t for t in timings if t.get("encoded-units") and not t.get("cached-units")]
        if not fresh or plan["scenario"] in UNKNOWN_SIZES:
            return self
        pixel_rate = (
            plan["images"]
            * image.pixels
            / statistics.median(_work_s(t, "preprocess") for t in fresh)
        )
        unit_s = statistics.median(_work_s(t, "encode") / t["encoded-units"] for t in fresh)
        flops = image.tower_flops / image.num_units / unit_s
        # The encoder that was measured is taken to be on the encoders' card.
        ratio = self.shared_encoder_flops / self.encoder_flops if self.encoder_flops > 0 else 1
        measured = self.measured | {"preprocess", "encode"}
        return Speeds(
            pixel_rate,
            flops,
            flops * ratio,
            self.engine_flops,
            self.engine_bandwidth,
            self.step_s,
            measured,
        )

    def _with_engine(
        self, result: Mapping[str, Any], done: list[Any], model: LanguageSizes
    ) -> "Speeds":
        if not result["median_tpot_ms"]:
            raise StartupError("the load test needs answers of more than one token")
        # The first release's files have no token counts for single requests.
        usual = result["total_input_tokens"] / len(done)
        prefills = [
            (
                r.get("prompt_tokens", usual) - r.get("cached_tokens", 0),
                _work_s(r["server_timing"], stage),
            )
            for r in done
            for stage in ["remote-prefill" if "remote-prefill" in r["server_timing"] else "prefill"]
        ]
        longest = max(tokens for tokens, _ in prefills)
        tokens, seconds = map(
            statistics.median, zip(*(p for p in prefills if p[0] > longest / 2), strict=True)
        )
        token_s = result["median_tpot_ms"] / 1000
        # A prefill is one step too, and only what it takes beyond a decoding step is arithmetic.
        arithmetic_s = max(seconds - token_s, seconds / 4)
        bare = replace(self, engine_flops=model.prefill_flops(tokens) / arithmetic_s, step_s=0)
        step_s = max(0, token_s - bare.decode_step_s(model, 1, usual))
        return replace(bare, step_s=step_s, measured=self.measured | {"prefill", "decode"})


def _work_s(timing: Mapping[str, float], stage: str) -> float:
    """The first release's files have only the whole stage, which is all work in a light test."""
    return max(timing.get(f"{stage}-work", timing[stage]), 0.01) / 1000
