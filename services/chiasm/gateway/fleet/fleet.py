"""Keeps the running variants in step with the list, which may change."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial

from chiasm.gateway.fleet.models_file import Listed, gateway_models
from chiasm.gateway.fleet.router import Router
from chiasm.gateway.fleet.variant import Variant
from chiasm.gateway.settings import GatewaySettings
from chiasm.models.from_peers import own_checkpoint
from chiasm.models.registry import is_tuned
from chiasm.runtime.concurrency import TaskGroup, in_background
from chiasm.runtime.errors import Unavailable
from chiasm.runtime.host.allocator import collect_and_freeze
from chiasm.runtime.watched import Watched

log = logging.getLogger(__name__)

CHECK_INTERVAL_S = 0.5
# A new gateway takes traffic once it has every model that is up. One counts as down when nothing
# has been loaded for SETTLE_S. No model may hold the gateway up for longer than MAX_START_S.
SETTLE_S, MAX_START_S = 5, 120


class OneModel:
    """The model of a gateway without --models. The gateway is ready only while it is."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._variant = Variant(Listed(settings))
        self.router = Router(self._variant)

    def check_ready(self) -> None:
        self._variant.loaded().check_ready()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        settings = self._variant.listed.settings
        own = await own_checkpoint(settings)
        async with in_background(self._variant.run(own)):
            # A mistake in local files ends the start before it listens. Peers may take minutes.
            if own and is_tuned(own, settings.encoder_impl):
                await self._variant.has_loaded.wait()
            yield


class Fleet:
    """The models of --models."""

    def __init__(self, settings: GatewaySettings) -> None:
        assert settings.models
        parse = partial(gateway_models, defaults=settings)
        self._file = Watched("models", [settings.models], parse)
        self.router = Router()
        self._running: dict[Variant, asyncio.Task[None]] = {}
        self._started, self._has_settled = time.monotonic(), False

    def check_ready(self) -> None:
        """No model's outage counts, since the gateway must go on serving the others."""
        if not self._has_settled:
            raise Unavailable("The gateway is looking for its models.")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with in_background(self._keep_following()):
            yield

    async def _keep_following(self) -> None:
        async with TaskGroup() as group:
            while True:
                self._follow(group)
                self._has_settled = self._has_settled or self._is_settled()
                await asyncio.sleep(CHECK_INTERVAL_S)

    def _follow(self, group: TaskGroup) -> None:
        unlisted = list(self._running)
        variants = []
        for listed in self._file.current():
            if variant := next((v for v in unlisted if _fits(v, listed)), None):
                unlisted.remove(variant)
                variant.listed = listed  # for its weight
            else:
                log.info("adding %s, as %s", listed.id, ", ".join(listed.names))
                variant = Variant(listed)
                self._running[variant] = group.start(variant.keep_running())
            variants.append(variant)

        outgoing = [variant for variant in unlisted if _is_still_needed(variant, variants)]
        self.router.update(variants, outgoing)
        for variant in unlisted:
            if variant not in outgoing:
                log.info("removing %s", variant.listed.id)
                group.start(_retire(variant, self._running.pop(variant)))

    def _is_settled(self) -> bool:
        now = time.monotonic()
        if all(variant.is_ready for variant in self._running) or now - self._started > MAX_START_S:
            return True
        return all(
            variant.has_failed or now - (variant.waiting_since or now) > SETTLE_S
            for variant in self._running
        )


def _fits(variant: Variant, listed: Listed[GatewaySettings]) -> bool:
    running = variant.listed
    is_same = running is listed or (running.id == listed.id and running.settings == listed.settings)
    return is_same and not variant.is_outdated


def _is_still_needed(unlisted: Variant, listed: Sequence[Variant]) -> bool:
    """A variant that has left the list serves a name until one on the list can do as much."""
    for name in unlisted.listed.names:
        heirs = [(v.is_ready, v.has_decoder) for v in listed if name in v.listed.names]
        if heirs and max(heirs) < (unlisted.is_ready, unlisted.has_decoder):
            return True
    return False


async def _retire(variant: Variant, running: asyncio.Task[None]) -> None:
    await variant.requests.idle.wait()
    running.cancel()
    await asyncio.wait([running])
    del running  # its traceback holds the model
    collect_and_freeze()
