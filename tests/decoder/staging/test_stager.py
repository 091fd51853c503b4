"""A claim that is released while it waits for an encoder, and then made again."""

import asyncio
from types import SimpleNamespace

from chiasm.decoder.staging.area import Slot
from chiasm.decoder.staging.engine_link import ENCODED, ENCODING
from chiasm.decoder.staging.stager import RequestUnits


class GatewayOfAnEvictedUnit:
    """A real engine cannot be made to release a claim at just this moment."""

    async def wait_until_ready(self, unit, then):
        asyncio.get_running_loop().call_soon(then)
        await asyncio.Future()  # the release always comes first

    async def receive(self, unit, slot):
        slot.tensor = "sent inline"

    async def fill_from_cache(self, unit, slot):
        return False


async def test_a_unit_waits_for_an_encoder_only_once():
    """Each wait costs a request its room in a full window, so it could be put off for ever."""
    unit = SimpleNamespace(name="a", key=b"a", inline=False, encoding=True)
    peers, news = GatewayOfAnEvictedUnit(), asyncio.Queue()
    call = RequestUnits([unit], peers, peers)
    first = asyncio.create_task(call.fill(unit, Slot(), news.put_nowait))
    assert await news.get() == ENCODING
    first.cancel()
    assert await news.get() == ENCODED

    await asyncio.wait_for(call.fill(unit, slot := Slot(), news.put_nowait), 5)
    assert slot.tensor == "sent inline"
    assert news.empty()
