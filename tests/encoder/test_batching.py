import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from chiasm.encoder import metrics
from chiasm.encoder.batcher import Batcher
from chiasm.encoder.model import EncoderModel, Unit
from chiasm.runtime.concurrency import in_background
from chiasm.runtime.errors import RequestError
from chiasm.runtime.tenancy import DEFAULT_SHARE, current_tenant
from chiasm.wire.types import UnitShape
from tests.support.checkpoints import write_checkpoint
from tests.support.photos import noise
from tests.support.towers import runner_of


def unit(columns, seed=0):
    """Of 2 x `columns` patches."""
    image = noise((14 * columns, 28), seed)
    return Unit(UnitShape(1, 28, image.width, columns // 2), memoryview(bytearray(image.tobytes())))


async def batches_of(requests, cancel=()):
    batches = []

    def record(units):
        batches.append([names[id(unit)] for unit in units])
        return lambda: [None] * len(units)

    units = {
        (r, i): unit(columns) for r, sizes in requests.items() for i, columns in enumerate(sizes)
    }
    names = {id(unit): f"{request}{index}" for (request, index), unit in units.items()}
    with ThreadPoolExecutor(1) as thread:
        batcher = Batcher(record, thread, 14, max_patches=12)
        calls = {}
        for (request, _), own in units.items():
            current_tenant.set(DEFAULT_SHARE.for_batches() if request == "bulk" else DEFAULT_SHARE)
            calls[names[id(own)]] = asyncio.create_task(batcher.encode(request, own))
        await asyncio.sleep(0)
        assert metrics.BACKLOG._value.get() == 2 * sum(map(sum, requests.values()))
        for name in cancel:
            calls.pop(name).cancel()
        running = asyncio.create_task(batcher.run())
        await asyncio.gather(*calls.values())
        running.cancel()
    assert metrics.BACKLOG._value.get() == 0
    return batches


async def test_batches_mix_requests_in_turn_up_to_the_budget():
    batches = await batches_of({"a": [2] * 5, "b": [2], "c": [20, 2]})
    assert batches == [["a0", "b0"], ["c0"], ["a1", "c1", "a2"], ["a3", "a4"]]


async def test_a_batchs_units_wait_for_all_live_ones_and_share_no_pass_with_them():
    batches = await batches_of({"bulk": [2] * 2, "a": [2] * 4})
    assert batches == [["a0", "a1", "a2"], ["a3"], ["bulk0"], ["bulk1"]]
    assert await batches_of({"bulk": [2] * 2}) == [["bulk0", "bulk1"]]


async def test_a_cancelled_unit_never_reaches_the_tower():
    assert await batches_of({"a": [2, 2], "b": [2]}, cancel=["a0", "b0"]) == [["a1"]]


async def test_at_depth_two_a_batch_starts_before_the_last_one_is_back():
    both_started = threading.Barrier(2, timeout=20)
    with ThreadPoolExecutor(1) as thread:
        batcher = Batcher(lambda _: lambda: [both_started.wait()], thread, 14, max_patches=4)
        async with in_background(batcher.run(depth=2)):
            results = await asyncio.gather(*(batcher.encode(name, unit(2)) for name in "ab"))
    assert sorted(results) == [0, 1]


def values(embedding):
    return torch.frombuffer(embedding.data, dtype=torch.float32)


async def test_a_live_unit_interrupts_a_batchs_pass_and_changes_neither_result(tiny):
    model = EncoderModel(runner_of(tiny("kimi-vl")))
    bulk, live = unit(8, seed=1), unit(4, seed=2)
    expected = [values(model.start([own])()[0]) for own in (bulk, live)]
    begun, is_done = threading.Event(), threading.Event()

    def start(units):
        while units[0] is bulk and not is_done.is_set():  # its pass lasts as long as it must
            begun.set()
            torch.ones(1).add(1)
        return model.start(units)

    with ThreadPoolExecutor(1) as thread:
        batcher = Batcher(start, thread, 14, max_patches=99)
        async with in_background(batcher.run()):
            current_tenant.set(DEFAULT_SHARE.for_batches())
            slow = asyncio.create_task(batcher.encode("bulk", bulk))
            await asyncio.to_thread(begun.wait)
            current_tenant.set(DEFAULT_SHARE)
            try:
                quick = await asyncio.wait_for(batcher.encode("live", live), 20)
            finally:
                is_done.set()
            torch.testing.assert_close([values(await slow), values(quick)], expected)


def test_running_out_of_device_memory_splits_the_batch(tiny):
    """A CPU cannot be made to raise a GPU's error, so the runner is wrapped."""
    runner = runner_of(tiny("kimi-vl"))

    def small_device(shapes, pixels):
        if sum(shape.num_rows for shape in shapes) > 4:
            raise torch.OutOfMemoryError
        return runner(shapes, pixels)

    vars(small_device).update(vars(runner))
    units = [unit(4, 1), unit(4, 2), unit(10, 3), unit(2, 4), unit(6, 5)]
    results, expected = (EncoderModel(r).start(units)() for r in (small_device, runner))
    assert "too little device memory" in results.pop(2).message
    del expected[2]
    torch.testing.assert_close(list(map(values, results)), list(map(values, expected)))


def test_a_unit_on_which_the_tower_raises_fails_alone(tiny):
    runner = runner_of(tiny("kimi-vl"))

    def with_a_bug(shapes, pixels):
        assert all(shape.num_rows != 3 for shape in shapes)
        return runner(shapes, pixels)

    vars(with_a_bug).update(vars(runner))
    first, bad, last = EncoderModel(with_a_bug).start([unit(2), unit(6), unit(4)])()
    assert "failed on this item" in bad.message
    expected = EncoderModel(runner).start([unit(2), unit(4)])()
    torch.testing.assert_close([values(first), values(last)], list(map(values, expected)))


async def test_a_caller_that_leaves_waits_for_the_batch_that_holds_its_pixels():
    began, may_end = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as thread:
        batcher = Batcher(lambda _: began.set() or (lambda: [may_end.wait(20)]), thread, 14, 4)
        async with in_background(batcher.run()):
            call = asyncio.create_task(batcher.encode("a", unit(2)))
            await asyncio.to_thread(began.wait)
            call.cancel()
            assert not (await asyncio.wait([call], timeout=0.05))[0]
            may_end.set()
            await asyncio.wait([call])
    assert call.cancelled()


def test_an_overflow_fails_only_its_own_unit(tmp_path):
    dtype = torch.float16
    # Black is 0 after this normalisation, and anything brighter overflows float16.
    extreme = {"image_mean": [0] * 3, "image_std": [1e-6] * 3}
    folder = write_checkpoint("kimi-vl", tmp_path, preprocessor_config=extreme)
    black = Unit(unit(2).shape, memoryview(bytearray(28 * 28 * 3)))
    bright, dark = EncoderModel(runner_of(folder, dtype)).start([unit(2), black])()
    assert isinstance(bright, RequestError)
    assert bright.code == "non_finite_embedding"
    assert torch.frombuffer(dark.data, dtype=dtype).isfinite().all()
