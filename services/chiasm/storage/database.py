"""The connection to SQLite or PostgreSQL, and the schema's migration."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import asyncpg
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Connection, event, func, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine

from chiasm.runtime.errors import StartupError, StorageUnavailable
from chiasm.storage import schema

log = logging.getLogger(__name__)

TIMEOUT_S = 10
MIGRATION_LOCK = 0x636869  # any number that other programs are unlikely to lock
# With these, what is committed survives a power cut, and what is deleted is overwritten.
SQLITE_PRAGMAS = ("synchronous = EXTRA", "secure_delete = ON", f"busy_timeout = {TIMEOUT_S}000")
FAULTS = (
    *(DBAPIError, PoolTimeout, OSError, TimeoutError),
    *(asyncpg.PostgresError, asyncpg.InterfaceError),
)


class Database:
    def __init__(self, engine: AsyncEngine) -> None:
        self._engine = engine

    @classmethod
    def sqlite(cls, path: Path) -> Self:
        url = URL.create("sqlite+aiosqlite", database=str(path))
        engine = create_async_engine(
            url, pool_size=1, max_overflow=0, pool_timeout=TIMEOUT_S, hide_parameters=True
        )

        @event.listens_for(engine.sync_engine, "connect")
        def set_up(connection: Any, record: Any) -> None:
            connection.isolation_level = None  # since `begin` below starts the transactions
            for pragma in SQLITE_PRAGMAS:
                connection.cursor().execute(f"PRAGMA {pragma}")

        @event.listens_for(engine.sync_engine, "begin")
        def begin(connection: Connection) -> None:
            connection.exec_driver_sql("BEGIN IMMEDIATE")  # it has no locks on rows

        return cls(engine)

    @classmethod
    def postgresql(cls, url: str) -> Self:
        if not url.startswith(("postgresql://", "postgres://")):
            raise StartupError("--database-url must begin with postgresql://")
        # A gateway that freezes must not keep its locks.
        limits = {"idle_in_transaction_session_timeout": f"{2 * TIMEOUT_S}s"}
        connect = partial(
            asyncpg.connect,
            url,
            timeout=TIMEOUT_S,
            command_timeout=TIMEOUT_S,
            server_settings=limits,
        )
        return cls(
            create_async_engine(
                "postgresql+asyncpg://",
                async_creator=connect,
                pool_pre_ping=True,
                pool_timeout=TIMEOUT_S,
                hide_parameters=True,
            )
        )

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[AsyncConnection]:
        """Commits when the block ends. Do nothing slow in it: on SQLite all others wait."""
        try:
            async with asyncio.timeout(2 * TIMEOUT_S), self._engine.begin() as connection:
                yield connection
        except FAULTS as error:
            log.warning("the database failed: %r", getattr(error, "orig", error))
            raise StorageUnavailable("The database is down or full. Try again later.") from None

    async def migrate(self) -> str:
        """Brings the schema up to date, and returns the store's id."""
        async with self.transaction() as connection:
            if connection.dialect.name == "postgresql":  # gateways may start together
                await connection.execute(select(func.pg_advisory_xact_lock(MIGRATION_LOCK)))
            await connection.run_sync(_upgrade)
            return str(await connection.scalar(select(schema.store.c.id)))

    async def close(self) -> None:
        await self._engine.dispose()


def _upgrade(connection: Connection) -> None:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "chiasm.storage:migrations")
    known = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
    found = MigrationContext.configure(connection).get_current_revision()
    if found and found not in known:
        raise StartupError(
            f"the database has schema version {found}, from a newer release, and this one knows "
            f"only up to {known[0]}; upgrade Chiasm, or give --no-storage"
        )
    if found != known[0]:
        log.info("migrating the database to schema version %s", known[0])
        command.upgrade(config, "head")
