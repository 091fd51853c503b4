"""The socket between the scheduler and the service."""

import asyncio

from chiasm.decoder.staging.engine_link import SOCKET_NAME, SchedulerEnd, serve_schedulers


async def test_a_claim_begins_only_when_the_released_ones_have_given_their_room_back(tmp_path):
    events = asyncio.Queue()

    async def hold(request_id, name, announce):
        events.put_nowait(f"{name} is held")
        try:
            await asyncio.Future()
        finally:
            await asyncio.sleep(0.01)  # as when it has a fetch to cancel
            events.put_nowait(f"{name} is free")

    async with serve_schedulers(tmp_path, hold), asyncio.timeout(10):
        scheduler = SchedulerEnd(str(tmp_path / SOCKET_NAME))
        scheduler.send([["claim", 0, "first", "a"]])
        assert await events.get() == "a is held"
        scheduler.send([["release", 0], ["claim", 1, "second", "b"]])
        assert [await events.get(), await events.get()] == ["a is free", "b is held"]
        del scheduler  # which closes its socket
        assert await events.get() == "b is free"
