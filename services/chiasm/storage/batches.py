"""Batches. The database is the queue: gateways lease a batch or a chunk of it, with a deadline.

Every lease has a random token, and a result counts only while the row still has that token. So work
that two gateways have done, because one seemed dead, is recorded once.
"""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from sqlalchemy import ColumnElement, Table, delete, exists, func, insert, select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from chiasm.runtime.errors import Conflict, NotFound, Overloaded
from chiasm.storage.database import Database
from chiasm.storage.files import File, add_file, no_file
from chiasm.storage.objects import Objects, Stored
from chiasm.storage.rows import ROW_BYTES, Account, Page, as_id, charge, new_id, now
from chiasm.storage.schema import batches, chunks, files, tenants

LEASE_S = 15
WINDOW_S = 24 * 3600
KEPT_S = 30 * 24 * 3600  # how long a batch is listed after its window
MAX_ACTIVE = 32  # of a tenant
# In a new batch's details: the names that its tenant could ask for when it was made. Another
# gateway may validate it, and may have other models.
SERVED = "served"
RELEASED: dict[str, Any] = {"lease": None, "leased_until": 0}
ACTIVE = ("validating", "in_progress", "finalizing", "cancelling")


class LeaseLost(Exception):
    """Another gateway has taken the work over, or it is no longer wanted."""


@dataclass(frozen=True, eq=False)
class Batch:
    tenant: str
    endpoint: str
    input_file_id: str
    output_expires_after: int
    details: dict[str, Any]
    id: str = field(default_factory=lambda: new_id("batch_"))
    status: str = "validating"
    model: str = ""  # known once it is valid
    expires_at: int = field(default_factory=lambda: now() + WINDOW_S)
    num_lines: int = 0
    num_completed: int = 0
    num_failed: int = 0
    lease: str | None = None
    leased_until: int = 0

    @property
    def stop_reason(self) -> str | None:
        """The status in which it will end, if its lines are no longer to be answered."""
        if self.status == "cancelling":
            return "cancelled"
        return "expired" if self.status != "finalizing" and self.expires_at <= now() else None


@dataclass(frozen=True)
class Chunk:
    batch_id: str
    number: int
    key: str
    num_bytes: int
    errors_start: int | None = None
    lease: str | None = None
    leased_until: int = 0

    @property
    def content(self) -> Stored:
        return Stored(self.key, self.num_bytes)


class Batches:
    def __init__(self, database: Database, objects: Objects) -> None:
        self._database, self._objects = database, objects

    async def create(self, account: Account, batch: Batch) -> None:
        async with self._database.transaction() as connection:
            if await charge(connection, account.name, ROW_BYTES) > account.quota:
                raise account.refusal()
            if not await connection.scalar(
                select(exists().where(files.c.id == batch.input_file_id))
            ):
                raise no_file(batch.input_file_id)  # it was deleted just now
            active = (batches.c.tenant == account.name) & batches.c.status.in_(ACTIVE)
            if (await connection.scalar(select(func.count()).where(active)) or 0) >= MAX_ACTIVE:
                raise Overloaded(f"You have {MAX_ACTIVE} batches under way.", code="tenant_limit")
            await connection.execute(insert(batches).values(asdict(batch)))

    async def get(self, tenant: str, batch_id: str) -> Batch:
        async with self._database.transaction() as connection:
            return await _get(connection, tenant, batch_id)

    async def page(self, tenant: str, page: Page) -> list[Batch]:
        query = page.of(select(batches).where(batches.c.tenant == tenant), batches.c.id)
        async with self._database.transaction() as connection:
            return [Batch(**row._asdict()) for row in await connection.execute(query)]

    async def cancel(self, tenant: str, batch_id: str) -> Batch:
        async with self._database.transaction() as connection:
            batch = await _get(connection, tenant, batch_id, lock=True)
            if batch.status in ("validating", "in_progress"):
                await _move(connection, batch, "cancelling")
            elif batch.status not in ("cancelling", "cancelled"):
                raise Conflict(f"The batch is {batch.status}, so it cannot be cancelled.")
            return await _get(connection, tenant, batch_id)

    async def active(self) -> list[tuple[Batch, int]]:
        """The batches that have not ended, oldest first, each with what its tenant stores."""
        query = select(batches, tenants.c.used_bytes).where(batches.c.status.in_(ACTIVE))
        query = query.join_from(batches, tenants, batches.c.tenant == tenants.c.name)
        async with self._database.transaction() as connection:
            rows = [row._asdict() for row in await connection.execute(query.order_by(batches.c.id))]
        return [(Batch(**row), used) for row in rows for used in [row.pop("used_bytes")]]

    async def lease_batch(self, batch: Batch) -> Batch | None:
        """For its validation, or for its end once nobody is answering any of its lines."""
        is_open = _is_open(batch)
        if batch.stop_reason:
            is_open &= chunks.c.leased_until > now()
        async with self._database.transaction() as connection:
            free = (batches.c.id == batch.id, batches.c.status == batch.status, _is_free(batches))
            taking = update(batches).where(*free, ~exists().where(is_open)).values(_new_lease())
            if not (await connection.execute(taking)).rowcount:
                return None
            batch = await _get(connection, batch.tenant, batch.id)
            if batch.status == "in_progress" and not batch.stop_reason:
                await _move(connection, batch, "finalizing")
            return await _get(connection, batch.tenant, batch.id)

    async def lease_chunk(self, batch: Batch) -> Chunk | None:
        is_wanted = exists().where(
            batches.c.id == batch.id,
            batches.c.status == "in_progress",
            batches.c.expires_at > now(),
            batches.c.lease.is_(None),
        )
        first = select(chunks.c.number).where(_is_open(batch), _is_free(chunks), is_wanted)
        first = (
            first.order_by(chunks.c.number).limit(1).with_for_update(of=chunks, skip_locked=True)
        )
        async with self._database.transaction() as connection:
            if (number := await connection.scalar(first)) is None:
                return None
            taking = update(chunks).where(chunks.c.batch_id == batch.id, chunks.c.number == number)
            taken = await connection.execute(taking.values(_new_lease()).returning(chunks))
            return Chunk(**taken.one()._asdict())

    async def extend(self, work: Batch | Chunk, seconds: int = LEASE_S) -> None:
        """Renews the lease, or with 0 seconds gives it up."""
        table = batches if isinstance(work, Batch) else chunks
        renewal = update(table).where(_holds(work)).values(leased_until=now() + seconds)
        async with self._database.transaction() as connection:
            if not (await connection.execute(renewal)).rowcount:
                raise LeaseLost

    async def begin(
        self, batch: Batch, model: str, contents: Sequence[Stored], num_lines: int
    ) -> None:
        """Ends the validation of a batch whose lines are in these objects."""
        rows = [asdict(Chunk(batch.id, n, it.key, it.num_bytes)) for n, it in enumerate(contents)]
        async with self._database.transaction() as connection:
            batch = await _still_held(connection, batch)
            await connection.execute(insert(chunks), rows)
            await _move(
                connection, batch, "in_progress", model=model, num_lines=num_lines, **RELEASED
            )

    async def answer(
        self,
        batch: Batch,
        chunk: Chunk,
        results: Stored,
        errors_start: int,
        counts: tuple[int, int],
    ) -> None:
        """Replaces a chunk's lines with their results. `counts` are of successes and failures."""
        done = {"key": results.key, "num_bytes": results.num_bytes, "errors_start": errors_start}
        totals = {
            "num_completed": batches.c.num_completed + counts[0],
            "num_failed": batches.c.num_failed + counts[1],
        }
        async with self._database.transaction() as connection:
            # Rows are always locked in this order: the tenant, the batch, its chunks.
            await charge(connection, batch.tenant, results.num_bytes)
            is_unended = (batches.c.id == batch.id) & batches.c.lease.is_(None)
            for change in (
                update(batches).where(is_unended).values(totals),
                update(chunks).where(_holds(chunk)).values(done),
            ):
                if not (await connection.execute(change)).rowcount:
                    raise LeaseLost
        await self._objects.discard([chunk.content])

    async def chunks_of(self, batch: Batch) -> list[Chunk]:
        query = select(chunks).where(chunks.c.batch_id == batch.id).order_by(chunks.c.number)
        async with self._database.transaction() as connection:
            return [Chunk(**row._asdict()) for row in await connection.execute(query)]

    async def end(
        self, batch: Batch, status: str, outputs: Mapping[str, File], **details: Any
    ) -> None:
        """`outputs` are its new files, by their fields in the batch."""
        async with self._database.transaction() as connection:
            await charge(connection, batch.tenant, 0)
            batch = await _still_held(connection, batch)
            spare = [f.content for f in outputs.values() if not await add_file(connection, f)]
            gone = delete(chunks).where(chunks.c.batch_id == batch.id).returning(chunks)
            old = [Chunk(**row._asdict()) for row in await connection.execute(gone)]
            charged = sum(chunk.num_bytes for chunk in old if chunk.errors_start is not None)
            await charge(connection, batch.tenant, -charged)
            details |= {name: file.id for name, file in outputs.items()}
            num_failed = batch.num_lines - batch.num_completed
            await _move(connection, batch, status, details, num_failed=num_failed)
        await self._objects.discard([*spare, *(chunk.content for chunk in old)])

    async def forget_old(self) -> None:
        is_old = batches.c.status.not_in(ACTIVE) & (batches.c.expires_at < now() - KEPT_S)
        async with self._database.transaction() as connection:
            owners = select(batches.c.tenant).where(is_old).distinct().order_by(batches.c.tenant)
            for tenant in (await connection.scalars(owners)).all():
                await charge(connection, tenant, 0)
                gone = await connection.execute(
                    delete(batches).where(is_old, batches.c.tenant == tenant)
                )
                await charge(connection, tenant, -ROW_BYTES * gone.rowcount)


def _is_open(batch: Batch) -> ColumnElement[bool]:
    return (chunks.c.batch_id == batch.id) & chunks.c.errors_start.is_(None)


def _is_free(table: Table) -> ColumnElement[bool]:
    return table.c.leased_until <= now()


def _new_lease() -> dict[str, Any]:
    return {"lease": secrets.token_hex(8), "leased_until": now() + LEASE_S}


def _holds(work: Batch | Chunk) -> ColumnElement[bool]:
    if isinstance(work, Batch):
        return (batches.c.id == work.id) & (batches.c.lease == work.lease)
    is_it = (chunks.c.batch_id == work.batch_id) & (chunks.c.number == work.number)
    return is_it & (chunks.c.lease == work.lease) & chunks.c.errors_start.is_(None)


async def _get(
    connection: AsyncConnection, tenant: str, batch_id: str, *, lock: bool = False
) -> Batch:
    query = select(batches).where(batches.c.tenant == tenant, batches.c.id == as_id(batch_id))
    if row := (await connection.execute(query.with_for_update() if lock else query)).first():
        return Batch(**row._asdict())
    raise NotFound(f"There is no batch {batch_id[:100]!r}.", code="batch_not_found")


async def _still_held(connection: AsyncConnection, leased: Batch) -> Batch:
    batch = await _get(connection, leased.tenant, leased.id, lock=True)
    if (batch.lease, batch.status) != (leased.lease, leased.status):
        raise LeaseLost
    return batch


async def _move(
    connection: AsyncConnection,
    batch: Batch,
    status: str,
    details: Mapping[str, Any] | None = None,
    **values: Any,
) -> None:
    """Gives a batch that is locked its next status, and notes the time."""
    shown = {name: value for name, value in batch.details.items() if name != SERVED}
    shown |= {f"{status}_at": now(), **(details or {})}
    change = update(batches).where(batches.c.id == batch.id)
    await connection.execute(change.values(status=status, details=shown, **values))
