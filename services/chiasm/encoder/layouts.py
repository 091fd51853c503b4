"""Measures units for preprocessors, beside the tower, so that no layout waits for a batch."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from chiasm.cache.layouts import recent_layouts
from chiasm.wire.types import Layout, UnitShape


class Layouts:
    def __init__(self, measure: Callable[[UnitShape], Layout]) -> None:
        self._measure = measure
        # The service's byte budget bounds its queue.
        self._thread = ThreadPoolExecutor(1, "layouts")
        self._recent = recent_layouts()  # only that thread uses it

    async def get(self, key: bytes, shape: UnitShape) -> Layout:
        return await asyncio.wrap_future(self._thread.submit(self._get, key, shape))

    def _get(self, key: bytes, shape: UnitShape) -> Layout:
        if key not in self._recent:
            self._recent[key] = self._measure(shape)
        return self._recent[key]
