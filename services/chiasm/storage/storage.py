"""A gateway's storage as a whole: its start, and its housekeeping."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from prometheus_client import Gauge
from sqlalchemy import select, union

from chiasm.runtime.concurrency import in_background
from chiasm.runtime.errors import Conflict, NotFound, StartupError, StorageUnavailable
from chiasm.runtime.settings import StorageSettings
from chiasm.storage.batches import Batches
from chiasm.storage.database import Database
from chiasm.storage.files import Files
from chiasm.storage.objects import MAX_WRITE_S, Objects
from chiasm.storage.responses import Responses
from chiasm.storage.schema import blobs, chunks

log = logging.getLogger(__name__)

UP = Gauge(
    "chiasm_storage_up",
    "Whether the database and the object store answered lately. Absent without storage.",
)

DATABASE_FILE, OBJECTS_FOLDER = "chiasm.sqlite", "objects"
OPEN_WAIT_S = 5  # that a request waits for a gateway that has just started
RETRY_INTERVAL_S, EXPIRY_INTERVAL_S, SWEEP_INTERVAL_S = 2, 30, 3600


class Storage:
    def __init__(self, settings: StorageSettings) -> None:
        folder, url = settings.data_dir, settings.database_url
        if not folder and not (url and settings.object_store_url):
            raise StartupError("give both --database-url and --object-store-url, or --data-dir")
        self._folder = folder and folder.expanduser().absolute()
        if url:
            self._database = Database.postgresql(url.get_secret_value())
        elif self._folder:
            self._database = Database.sqlite(self._folder / DATABASE_FILE)
        place = settings.object_store_url or (self._folder and self._folder / OBJECTS_FOLDER)
        assert place
        self.objects = Objects(place)
        self.files = Files(self._database, self.objects)
        self.batches = Batches(self._database, self.objects)
        self.responses = Responses(self._database, self.objects)
        self.is_open = asyncio.Event()
        self.is_down = False  # whether it failed when it was last tried
        which = (
            "unless they say store: false" if settings.store_by_default else "if they ask for it"
        )
        self._what = f"files, batches and, {which}, responses for {settings.response_days:g} days"
        self._has_own_database = not url
        self._where = f"{'PostgreSQL' if url else 'SQLite'} and {place}"

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Does not wait for the stores, since requests that need none must not."""
        try:
            async with in_background(self._keep_house()):
                yield
        finally:
            await self._database.close()

    async def wait_until_open(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(OPEN_WAIT_S):
                await self.is_open.wait()
                return
        raise StorageUnavailable("Storage has not been reached yet. Try again later.")

    async def open(self) -> None:
        if self._folder:
            try:
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
                if self._has_own_database and not (self._folder / DATABASE_FILE).exists():
                    (self._folder / DATABASE_FILE).touch(0o600)
            except OSError as error:
                raise StorageUnavailable(f"cannot use {self._folder}: {error.strerror}") from None
        self.objects.open(await self._database.migrate())
        self.is_open.set()
        log.info("clients' %s are kept in %s", self._what, self._where)

    async def _keep_house(self) -> None:
        swept_at, last_problem = 0.0, ""
        while True:
            try:
                if not self.is_open.is_set():
                    await self.open()
                await self.expire()
                if time.time() - swept_at > SWEEP_INTERVAL_S:
                    await self.sweep(time.time() - 2 * MAX_WRITE_S)
                    swept_at = time.time()
                await self.objects.delete(["probe"])
                problem = ""
            except StorageUnavailable as error:
                if (problem := error.message) != last_problem:
                    log.error("storage is unavailable: %s", problem)
            self.is_down = bool(problem)
            UP.set(not problem)
            last_problem = problem
            await asyncio.sleep(RETRY_INTERVAL_S if problem else EXPIRY_INTERVAL_S)

    async def expire(self) -> None:
        while expired := await self.files.expired():
            for tenant, file_id in expired:
                with suppress(NotFound, Conflict):  # another gateway has come first
                    await self.files.delete(tenant, file_id)
        await self.batches.forget_old()
        await self.responses.remove_expired()

    async def sweep(self, before: float) -> None:
        """Removes the objects that were written before then, and have no row."""
        async for names in self.objects.parts_before(before):
            keys = {name.partition(".")[0] for name in names}
            known = union(*(select(t.c.key).where(t.c.key.in_(keys)) for t in (blobs, chunks)))
            async with self._database.transaction() as connection:
                keys -= set(await connection.scalars(known))
            await self.objects.delete(name for name in names if name.partition(".")[0] in keys)
