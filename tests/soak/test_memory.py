"""Memory stays flat under endless distinct images. `make soak` runs the full size."""

import asyncio
import json
import os
from collections import Counter

import httpx
import numpy as np
import psutil
import pytest
from PIL import Image

from tests.support.checkpoints import write_checkpoint
from tests.support.photos import data_url, file_of, image_part, user
from tests.support.processes import RedisServer, Serve
from tests.support.replies import CHAT

pytestmark = [pytest.mark.engine, pytest.mark.slow, pytest.mark.timeout(7200)]

NUM_REQUESTS = int(os.environ.get("SOAK_REQUESTS", 96))
IMAGES_PER_REQUEST, CONCURRENCY, MAX_TRIES = 32, 64, 600
PATCH_LIMIT = 16
REDIS_BYTES = 8 * 2**20  # the first run fills it
ALLOWED_GROWTH = 1.05


def request_body(seed, num_images, max_tokens):
    random = np.random.default_rng(seed)
    images = (
        Image.frombytes("RGB", (512, 512), random.bytes(512 * 512 * 3)) for _ in range(num_images)
    )
    parts = [image_part(data_url(file_of(image, "JPEG"), "image/jpeg")) for image in images]
    return json.dumps({"messages": [user(*parts)], "max_tokens": max_tokens, "ignore_eos": True})


async def run(stack, name, count, num_images, max_tokens):
    statuses, numbers = Counter(), iter(range(count))

    async def client(http):
        for number in numbers:
            body = request_body([*name.encode(), number], num_images, max_tokens)
            for _ in range(MAX_TRIES):
                response = await http.post(CHAT, content=body)
                statuses[response.status_code] += 1
                if response.status_code not in (429, 503):
                    break
                await asyncio.sleep(float(response.headers["retry-after"]))
            assert response.status_code == 200, response.text

    async with httpx.AsyncClient(base_url=stack.url, timeout=1800) as http:
        await asyncio.gather(*(client(http) for _ in range(CONCURRENCY)))
    assert statuses[200] == count
    await asyncio.sleep(3)
    return statuses


def resident(stack):
    launcher = psutil.Process(stack.process.pid)
    sizes = {}
    for service in launcher.children():
        for process in [service, *service.children(recursive=True)]:
            role = service.cmdline()[-1].rpartition("/")[2]
            sizes[f"{role}{'' if process is service else ' child'} {process.pid}"] = (
                process.memory_info().rss
            )
    return sizes


def peak(name):
    status = open(f"/proc/{name.rpartition(' ')[2]}/status").read()  # noqa: SIM115
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    limit = {"in_token_limit": PATCH_LIMIT}
    model = write_checkpoint("kimi-vl", tmp_path_factory.mktemp("soak"), preprocessor_config=limit)
    with (
        RedisServer(maxmemory=REDIS_BYTES) as redis,
        Serve(model, redis_url=redis.url, max_model_len=2048, log_level="warning") as serve,
    ):
        serve.redis = redis
        yield serve.wait_ready()


@pytest.mark.parametrize(
    ("count", "num_images", "max_tokens"),
    [(NUM_REQUESTS, IMAGES_PER_REQUEST, 1), (CONCURRENCY + NUM_REQUESTS // 16, 4, 256)],
    ids=["many images", "long outputs"],
)
async def test_a_second_run_leaves_no_process_larger(stack, count, num_images, max_tokens):
    sizes, idle = [], resident(stack)
    for name in ("first", "second"):
        with stack.growth("chiasm_encoded_units_total") as encoded:
            statuses = await run(stack, f"{name} {max_tokens}", count, num_images, max_tokens)
            print(f"{name} run: {dict(statuses)}, {encoded():.0f} units encoded")
            assert encoded() >= count * num_images
        sizes.append(resident(stack))
        assert stack.redis.client.info()["used_memory"] <= REDIS_BYTES
    print("MiB before, after the first run, after the second, and at the peak:")
    for name, first in sizes[0].items():
        print(
            name,
            *(f"{size / 2**20:.0f}" for size in (idle[name], first, sizes[1][name], peak(name))),
        )
    assert stack.redis.client.info()["evicted_keys"] > 0
    assert [
        name for name, first in sizes[0].items() if sizes[1][name] > first * ALLOWED_GROWTH
    ] == []
