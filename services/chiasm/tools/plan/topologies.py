"""What a layout with so many replicas does under a load.

Each encoder, prefiller and decoder is an M/D/1 queue. The limit on the first token is compared with
the sum of their 99th percentiles, and that on further tokens with a mean. A decoder's batch is its
rate times a request's duration, and must fit its KV cache. A repeated image is neither preprocessed
nor encoded, but a plain vLLM replica has cached only the images that came to it.
"""

import math
from dataclasses import dataclass
from enum import StrEnum

from chiasm.runtime.settings import GIB, SHARED_ENCODER_FRACTION, engine_fraction
from chiasm.tools.plan.cards import Card
from chiasm.tools.plan.queues import tail_wait_s
from chiasm.tools.plan.sizes import ImageSizes, LanguageSizes, Workload
from chiasm.tools.plan.speeds import Speeds

MAX_SEQUENCES = 1024  # in one engine
WORKING_BYTES = 3 * GIB  # on each card, for activations and CUDA graphs
NETWORK_BYTES_S = 1.25e9  # for embeddings, which go to Redis and come back
KV_BYTES_S = 12.5e9  # over RDMA
CORE_UTILISATION = 0.6  # cores are cheap, so preprocessors get enough not to queue
MOST_UTILISATION = 0.9  # of any pool, even with no latency limits: queues explode near 1


class Topology(StrEnum):
    """The ways to deploy a model, from the simplest to the most complex."""

    PLAIN = "plain vLLM"
    SHARED = "shared GPUs"
    SEPARATE = "encoder pool"
    SPLIT = "prefill split"

    @property
    def has_encoder_pool(self) -> bool:
        return self in (Topology.SEPARATE, Topology.SPLIT)


@dataclass(frozen=True)
class Outcome:
    utilisation: dict[str, float]  # by pool
    waits_s: dict[str, float]  # the 99th percentile, by pool
    ttft_s: float  # the 99th percentile
    tpot_s: float  # the mean
    batch: float  # sequences in one decoder
    cores: int  # of the preprocessors


@dataclass(frozen=True)
class System:
    """A layout of one model on one kind of engine, for one kind of request."""

    topology: Topology
    model: LanguageSizes
    image: ImageSizes
    work: Workload
    speeds: Speeds
    card: Card
    encoder_card: Card
    engine_cards: int

    @property
    def pools(self) -> list[str]:
        if self.topology is Topology.SPLIT:
            return ["encoder", "prefill", "decoder"]
        return ["encoder", "decoder"] if self.topology.has_encoder_pool else ["decoder"]

    @property
    def prompt_tokens(self) -> float:
        return self.work.text_tokens + self.work.images * self.image.tokens

    def price(self, replicas: dict[str, int]) -> float:
        engines = replicas["decoder"] + replicas.get("prefill", 0)
        encoders = replicas.get("encoder", 0) * self.encoder_card.price
        return round(engines * self.engine_cards * self.card.price + encoders, 6)

    @property
    def most_sequences(self) -> float:
        """The number of sequences that one decoder's KV cache holds."""
        share = engine_fraction(SHARED_ENCODER_FRACTION if self.topology is Topology.SHARED else 0)
        free = (
            self.engine_cards * (share * self.card.memory - WORKING_BYTES) - self.model.weight_bytes
        )
        copies = max(1, min(self.engine_cards, 8) / self.model.kv_heads)
        tokens = self.prompt_tokens + self.work.output_tokens
        each = tokens * self.model.kv_bytes * copies + self.model.state_bytes
        return min(MAX_SEQUENCES, free / each)

    def outcome(self, rate: float, replicas: dict[str, int]) -> Outcome:
        work, speeds, topology, decoders = (
            self.work,
            self.speeds,
            self.topology,
            replicas["decoder"],
        )
        # A plain replica knows only the repeated images that came to it.
        known = work.repeat_share / (decoders if topology is Topology.PLAIN else 1)
        new_images = work.images * (1 - known)
        image_s = self.image.pixels / speeds.pixel_rate
        encode_s = new_images * self.image.tower_flops / self._encoder_flops
        prefill_s = self.model.prefill_flops(self.prompt_tokens) / speeds.engine_flops
        # The time for which each request stalls the other streams of its decoder.
        blocking_s = (0 if topology.has_encoder_pool else encode_s) + (
            0 if topology is Topology.SPLIT else prefill_s
        )

        # Each queue's arrivals, its work for one, and its servers. Keys and conversations pick
        # their replica, so each replica is a queue of its own.
        queues: dict[str, tuple[float, float, int]] = {}
        cores = max(1, math.ceil(rate * new_images * image_s / CORE_UTILISATION))
        before_s = 0.0 if topology.has_encoder_pool else encode_s
        if self.card.is_cpu:
            blocking_s += new_images * image_s
            before_s += new_images * image_s
        else:  # plain vLLM is taken to have as many cores, in its API servers
            queues["preprocessor"] = (rate * new_images, image_s, cores)
            before_s += math.ceil(new_images / cores) * image_s
        if topology is not Topology.PLAIN:
            before_s += (work.images + new_images) * self.image.embedding_bytes / NETWORK_BYTES_S
        if topology.has_encoder_pool:
            spread = min(replicas["encoder"], max(1, new_images * self.image.num_units))
            queues["encoder"] = (rate * spread / replicas["encoder"], encode_s / spread, 1)
            before_s += encode_s / spread
        if topology is Topology.SPLIT:
            queues["prefill"] = (rate / replicas["prefill"], prefill_s, 1)
            before_s += self.prompt_tokens * self.model.kv_bytes / KV_BYTES_S
        queues["decoder"] = (rate / decoders, blocking_s, 1)

        waits = {pool: tail_wait_s(*queue) for pool, queue in queues.items()}
        utilisation = {
            pool: r * seconds / servers for pool, (r, seconds, servers) in queues.items()
        }
        batch, tpot_s = self._decoding(rate / decoders, utilisation["decoder"])
        # Decoding counts as its share of the throughput at the largest batch. Busy time would
        # mislead, since even one sequence keeps a decoder busy.
        most = self.most_sequences
        utilisation["decoder"] += rate / decoders * self._steps * self._step_s(most) / most
        ttft_s = before_s + prefill_s + sum(waits.values()) + self._step_s(min(batch, most))
        return Outcome(utilisation, waits, ttft_s, tpot_s, batch, cores)

    def short_pool(self, outcome: Outcome) -> str | None:
        """The pool that needs another replica for the load to be met, if any."""
        busiest = max(self.pools, key=outcome.utilisation.__getitem__)
        if outcome.utilisation[busiest] > MOST_UTILISATION:
            return busiest
        if outcome.tpot_s > self.work.limits_s.get("tpot", math.inf):
            return "decoder"
        if outcome.ttft_s > self.work.limits_s.get("ttft", math.inf):
            return max(self.pools, key=outcome.waits_s.__getitem__)
        return None

    @property
    def _encoder_flops(self) -> float:
        if self.topology.has_encoder_pool:
            return self.speeds.encoder_flops
        # vLLM spreads its tower over an engine's cards. Ours is on the first, and the others wait.
        return self.speeds.shared_encoder_flops * (
            self.engine_cards if self.topology is Topology.PLAIN else 1
        )

    @property
    def _steps(self) -> float:
        return self.work.output_tokens - 1  # the prefill gives the first token

    def _step_s(self, batch: float) -> float:
        context = self.prompt_tokens + self.work.output_tokens / 2
        return self.speeds.decode_step_s(self.model, max(1, batch), context)

    def _decoding(self, rate: float, blocked: float) -> tuple[float, float]:
        """A decoder's batch and its time for a token. By Little's law each follows from the other.
        A request meets the others' sequences, and adds its own."""
        batch, tpot_s = 1.0, math.inf
        while blocked < 1 and batch <= self.most_sequences:
            tpot_s = self._step_s(batch) / (1 - blocked)
            before, batch = batch, 1 + rate * self._steps * tpot_s
            if batch < before * 1.001:
                return batch, tpot_s
        return batch, math.inf
