"""What a decode worker holds, and who is blamed when it fails."""

import asyncio
from contextlib import closing

import psutil
import pytest

from chiasm.preprocessor.workers.jobs import DecodeJob, DecodeOptions
from chiasm.preprocessor.workers.pool import DecodeWorkers
from chiasm.runtime.errors import InvalidRequest, Unavailable
from tests.support.documents import pdf
from tests.support.towers import family_of


@pytest.fixture
async def workers(tiny, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    monkeypatch.setenv("CHIASM_REDIS_URL", "redis://:secret@redis")
    options = DecodeOptions("document", family_of(tiny("kimi-k2.5")).media, 10**5)
    others = set(psutil.Process().children())
    with closing(DecodeWorkers(1, 20)) as pool:
        (pool.first,) = set(psutil.Process().children()) - others

        async def decode(file):
            job = DecodeJob(options, options.open(file)[0].layout, "", "")
            return await pool.run(job, file, lambda *_: None)

        pool.decode = decode
        yield pool


async def test_a_worker_holds_no_secret(workers):
    await workers.decode(pdf("One"))
    assert "secret" not in str(workers.first.environ())


async def test_a_page_that_needs_too_much_memory_is_refused_and_harms_no_other(workers):
    shapes = pdf(lambda canvas: canvas.addLiteral("9 9 m 10 10 l S\n" * 1_500_000))
    with pytest.raises(InvalidRequest, match="needs more than 251 MiB"):
        await workers.decode(shapes)
    assert await workers.decode(pdf("One"))


async def test_a_worker_that_is_killed_is_not_the_files_fault(workers):
    workers.first.suspend()
    job = asyncio.create_task(workers.decode(pdf("One")))
    await asyncio.sleep(0.1)
    workers.first.kill()
    with pytest.raises(Unavailable, match="killed"):
        await job


async def test_a_worker_that_gets_no_cpu_time_is_not_the_files_fault(workers):
    workers.first.suspend()
    workers._timeout_s = 0.1
    with pytest.raises(Unavailable, match="too little CPU time"):
        await workers.decode(pdf("One"))
