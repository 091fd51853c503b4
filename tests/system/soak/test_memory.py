"""Memory stays flat under endless distinct images. `make soak` runs the full size."""

import json
import os
import time
from pathlib import Path

import psutil
import pytest

from chiasm_loadtest import pictures
from tests.support.processes import flags, run_chiasm
from tests.system.soak.conftest import REDIS_BYTES

pytestmark = [pytest.mark.engine, pytest.mark.slow, pytest.mark.timeout(7200)]

NUM_REQUESTS = int(os.environ.get("SOAK_REQUESTS", 64))
ALLOWED_GROWTH = 1.05
# A short first run may miss the allocators' high-water marks, which the second then reaches.
SLACK_MIB = 0 if NUM_REQUESTS >= 1024 else 12
SETTLING_S = 10


def memory(stack):
    """Each process's resident and peak MiB."""
    sizes = {}
    for service in psutil.Process(stack.process.pid).children():
        for process in [service, *service.children(recursive=True)]:
            role = service.cmdline()[-1].rpartition("/")[2]
            status = Path(f"/proc/{process.pid}/status").read_text()
            sizes[f"{role}{'' if process is service else ' child'} {process.pid}"] = [
                int(status.split(name)[1].split()[0]) / 1024 for name in ("VmRSS:", "VmHWM:")
            ]
    return sizes


def allowed_peaks():
    """The formulas of docs/memory.md, in MiB, with the budgets as full as this load can make
    them. Pixels, embeddings and weights are too small here to count for more than 10."""
    bodies = 64 * 32 * len(pictures.noise("any", (512, 512))) / 2**20
    return {
        "gateway": 400 + 4 * bodies,
        "preprocessor": 160 + 1.1 * (1.75 * bodies) + 10,
        "preprocessor child": 250 + 10,
        "encoder": 700 + 10,
        "decoder": 1300,
        "decoder child": 1500 + 64 + 10,  # with its KV cache
    }


@pytest.mark.parametrize(
    ("requests", "images", "output_tokens"),
    [(NUM_REQUESTS, 32, 1), (64 + NUM_REQUESTS // 16, 4, 256)],
    ids=["many images", "long outputs"],
)
def test_a_second_run_leaves_no_process_larger(stack, tmp_path, requests, images, output_tokens):
    load = flags(scenario="soak", requests=requests, images=images, output_tokens=output_tokens)
    load += flags(url=stack.url, timeout=1800, output=tmp_path / "result.json")
    sizes = [memory(stack)]
    for seed in (output_tokens, output_tokens + 1):
        with stack.growth("chiasm_encoded_units_total") as encoded:
            run = run_chiasm("loadtest", *load, "--seed", seed, timeout=3600)
            assert run.returncode == 0, run.stdout + run.stderr
            assert encoded() >= requests * images
        result = json.loads((tmp_path / "result.json").read_text())
        print({name: result[name] for name in ("completed", "retried_refusals", "duration")})
        assert result["completed"] == requests
        time.sleep(SETTLING_S)
        sizes.append(memory(stack))
        assert stack.redis.client.info()["used_memory"] <= REDIS_BYTES

    before, first, second = sizes
    print("MiB before, after the first run, after the second, and at the peak:")
    for name in first:
        print(name, *map(round, (before[name][0], first[name][0], *second[name])))
    assert stack.redis.client.info()["evicted_keys"] > 0
    limits = {name: resident * ALLOWED_GROWTH + SLACK_MIB for name, (resident, _) in first.items()}
    assert [name for name in first if second[name][0] > limits[name]] == []
    for role, allowed in allowed_peaks().items():
        assert max(second[name][1] for name in second if name.rpartition(" ")[0] == role) < allowed
