"""Measures units for preprocessors, beside the tower, so that no layout waits for a batch."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from chiasm.cache.layouts import recent_layouts
from chiasm.wire.types import Layout, UnitShape


class Layouts:
    def __init__(self, measure: Callable[[UnitShape], Layout]) -> None:
        self._measure = measure
        self._thread = ThreadPoolExecutor(
            1, "layouts"
        )  # the service's byte budget bounds its queue
        self._recent = recent_layouts()  # only that thread uses it

    async def get(self, shape: UnitShape) -> Layout:
        return await asyncio.wrap_future(self._thread.submit(self._get, shape))

    def _get(self, shape: UnitShape) -> Layout:
        if shape not in self._recent:
            self._recent[shape] = self._measure(shape)
        return self._recent[shape]
