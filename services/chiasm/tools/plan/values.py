"""A sizing as the chart's values."""

import math
from typing import Any, NamedTuple

from chiasm.runtime.settings import GIB
from chiasm.tools.plan.search import Sizing
from chiasm.tools.plan.speeds import NODE_CARDS
from chiasm.tools.plan.topologies import MOST_UTILISATION, NETWORK_BYTES_S, Topology

# Tokens a second for one gateway: half of docs/performance.md's figure with one token a chunk.
GATEWAY_TOKENS_S = 5000
POD_CORES = 4  # in one preprocessor pod
CACHED_S = 600  # how long Redis should keep an image that may be repeated
REDIS_SHARE = 0.7  # the share of Redis's memory that holds entries
MAX_REDIS_GIB = 256  # on one node
LOADING_BYTES_S = 60e6  # the assumed speed of downloading the weights
LEAST_CLUSTER_NODES = 3  # Redis's own minimum
CLUSTER_SECRET = "chiasm-redis-cluster"


class RedisSize(NamedTuple):
    nodes: int
    gib: int  # of each
    utilisation: float  # of each one's link

    @property
    def demand(self) -> str:
        return (
            f"This load needs a Redis Cluster of {self.nodes} primaries, each with {self.gib}Gi "
            f"and 10 Gbit/s. Put its URL under the key `url` of the Secret {CLUSTER_SECRET}."
        )


def chart_values(sizing: Sizing, model: str, revision: str | None) -> dict[str, Any]:
    system, rate, on_cpu = sizing.system, sizing.rate, sizing.system.card.is_cpu
    weights = system.model.weight_bytes
    cores = sizing.outcome.cores
    pod_cores = min(cores, POD_CORES)
    startup_s = max(1800, round(weights / LOADING_BYTES_S, -2))
    values: dict[str, Any] = {
        "model": {"name": model, "revision": revision or "", "startupSeconds": int(startup_s)},
        "gateway": {
            "replicas": math.ceil(rate * system.work.output_tokens / GATEWAY_TOKENS_S),
            "memory": "4Gi",
        },
        "preprocessor": {
            "replicas": math.ceil(cores / pod_cores),
            "cpu": pod_cores,
            "memory": f"{3 * pod_cores}Gi",
        },
    }
    if on_cpu:
        values["model"]["dtype"] = "float32"
    if "encoder" in sizing.replicas:
        values["encoder"] = {"replicas": sizing.replicas["encoder"], "memory": "16Gi"}
    for pool in sizing.replicas.keys() - {"encoder"}:
        values[pool] = {"replicas": sizing.replicas[pool], **_engine(sizing)}
    values["decoder"]["withEncoder"] = not system.topology.has_encoder_pool
    if system.topology is Topology.SPLIT:
        values["prefill"]["enabled"] = True
    redis = redis_size(sizing)
    # The chart's Redis is one instance. No pod starts until this Secret names a cluster.
    cluster = {"externalUrlSecret": {"name": CLUSTER_SECRET}}
    values["redis"] = {"memory": f"{redis.gib}Gi"} if redis.nodes == 1 else cluster
    return values


def redis_size(sizing: Sizing) -> RedisSize:
    """Every embedding is read, and a new one is written. Memory is for ten minutes of new images
    if any repeat, and else for those in transit."""
    work = sizing.system.work
    read = sizing.rate * work.images * _embedding_bytes(sizing)
    written = read * (1 - work.repeat_share)
    links = (read + written) / NETWORK_BYTES_S
    gib = written * (CACHED_S if work.repeat_share else 30) / REDIS_SHARE / GIB
    nodes = math.ceil(links / MOST_UTILISATION)
    nodes = 1 if nodes <= 1 else max(nodes, LEAST_CLUSTER_NODES)
    return RedisSize(nodes, min(MAX_REDIS_GIB, max(1, math.ceil(gib / nodes))), links / nodes)


def _embedding_bytes(sizing: Sizing) -> int:
    return sizing.system.image.embedding_bytes * (2 if sizing.system.card.is_cpu else 1)


def _engine(sizing: Sizing) -> dict[str, Any]:
    system = sizing.system
    if system.card.is_cpu:  # in float32, with the tower and the KV cache
        memory = f"{math.ceil(2 * system.model.weight_bytes / GIB) + 8}Gi"
        return {"image": "cpu", "gpu": {"count": 0}, "memory": memory}
    count = min(system.engine_cards, NODE_CARDS)
    return {
        "gpu": {"count": count},
        "nodes": system.engine_cards // count,
        "cpu": 4 + 4 * count,
        "memory": f"{16 + 32 * count}Gi",
        "sharedMemory": f"{1 if count == 1 else 4 * count}Gi",
        "expertParallel": count > 1 and system.model.expert_bytes > 0,
    }
