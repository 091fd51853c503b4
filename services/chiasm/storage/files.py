"""Tenants' files. The object is written first and its row second, and deleted the other way.

Each content is stored once for each tenant, under its hash. A sweep removes objects with no row.
"""

from collections.abc import AsyncIterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from sqlalchemy import ColumnElement, Row, Select, delete, exists, insert, or_, select
from sqlalchemy.ext.asyncio import AsyncConnection

from chiasm.runtime.errors import Conflict, NotFound, TooLarge
from chiasm.storage.database import Database
from chiasm.storage.objects import Objects, Stored
from chiasm.storage.rows import ROW_BYTES, Account, Page, as_id, charge, new_id, now
from chiasm.storage.schema import batches, blobs, files

EXPIRED_AT_ONCE = 200


@dataclass(frozen=True)
class File:
    tenant: str
    filename: str
    purpose: str
    media_type: str
    expires_at: int | None = None
    id: str = field(default_factory=lambda: new_id("file-"))
    created_at: int = field(default_factory=now)
    content: Stored = field(default=Stored("", 0))
    response_id: str | None = None  # of the stored response that holds it, and lists it alone


class Files:
    def __init__(self, database: Database, objects: Objects) -> None:
        self._database, self._objects = database, objects

    async def room(self, account: Account) -> int:
        """The bytes that are left of the tenant's quota."""
        async with self._database.transaction() as connection:
            return account.quota - await charge(connection, account.name, 0)

    async def create(self, account: Account, file: File, pieces: AsyncIterable[bytes]) -> File:
        file = replace(file, content=await self._objects.write(pieces))
        try:
            async with self._database.transaction() as connection:
                is_new = await add_file(connection, file)
                if await charge(connection, account.name, 0) > account.quota:
                    raise account.refusal()
        except TooLarge:  # after any other failure the row may exist, so the sweep must decide
            await self._objects.discard([file.content])
            raise
        if not is_new:
            await self._objects.discard([file.content])
        return file

    async def get(self, tenant: str, file_id: str) -> File:
        if found := await self.find(tenant, [file_id]):
            return found[0]
        raise no_file(file_id)

    async def find(self, tenant: str, ids: Sequence[str]) -> list[File]:
        return await self.page(tenant, Page(len(ids)), ids=ids)

    async def page(
        self, tenant: str, page: Page, purpose: str = "", ids: Sequence[str] = ()
    ) -> list[File]:
        query = _with_contents().where(files.c.tenant == tenant, _is_current())
        if purpose:
            query = query.where(files.c.purpose == purpose)
        if ids:
            query = query.where(files.c.id.in_(list(map(as_id, ids))))
        else:
            query = query.where(files.c.response_id.is_(None))
        async with self._database.transaction() as connection:
            return list(map(_file, await connection.execute(page.of(query, files.c.id))))

    async def delete(self, tenant: str, file_id: str) -> None:
        async with self._database.transaction() as connection:
            await charge(connection, tenant, 0)
            own = (files.c.tenant == tenant) & (files.c.id == as_id(file_id))
            query = select(files.c.response_id, _is_being_read().label("is_read")).where(own)
            if not (found := (await connection.execute(query)).first()):
                raise no_file(file_id)
            if found.is_read:
                raise Conflict("A batch is reading this file. Try again when it is in progress.")
            if found.response_id:
                raise Conflict(f"The file is part of {found.response_id}. Delete that.")
            contents = await remove_files(connection, tenant, own)
        await self._objects.discard(contents)

    async def expired(self) -> list[tuple[str, str]]:
        """The tenants and ids of some files that are to be deleted."""
        query = select(files.c.tenant, files.c.id).where(~_is_current()).limit(EXPIRED_AT_ONCE)
        async with self._database.transaction() as connection:
            return [(row.tenant, row.id) for row in await connection.execute(query)]


async def add_file(connection: AsyncConnection, file: File) -> bool:
    """Adds its rows. Returns false if the tenant has that content, so that its object is spare."""
    content = file.content
    await charge(connection, file.tenant, ROW_BYTES)
    same = exists().where(blobs.c.tenant == file.tenant, blobs.c.hash == content.hash)
    if is_new := not await connection.scalar(select(same)):
        await connection.execute(insert(blobs).values(tenant=file.tenant, **asdict(content)))
        await charge(connection, file.tenant, content.num_bytes)
    row = {name: value for name, value in asdict(file).items() if name != "content"}
    await connection.execute(insert(files).values(hash=content.hash, **row))
    return is_new


async def remove_files(
    connection: AsyncConnection, tenant: str, which: ColumnElement[bool]
) -> list[Stored]:
    """Removes their rows, and returns the objects that no file needs any more."""
    hashes = (await connection.scalars(delete(files).where(which).returning(files.c.hash))).all()
    shown = exists().where(files.c.tenant == tenant, files.c.hash == blobs.c.hash)
    unused = delete(blobs).where(blobs.c.tenant == tenant, blobs.c.hash.in_(hashes), ~shown)
    gone = await connection.execute(unused.returning(blobs.c.key, blobs.c.num_bytes))
    contents = [Stored(*row) for row in gone]
    freed = ROW_BYTES * len(hashes) + sum(content.num_bytes for content in contents)
    await charge(connection, tenant, -freed)
    return contents


def no_file(file_id: str) -> NotFound:
    return NotFound(f"There is no file {file_id[:100]!r}.", code="file_not_found")


def _is_being_read() -> ColumnElement[bool]:
    return exists().where(batches.c.status == "validating", batches.c.input_file_id == files.c.id)


def _is_current() -> ColumnElement[bool]:
    return or_(files.c.expires_at.is_(None), files.c.expires_at > now(), _is_being_read())


def _with_contents() -> Select[Any]:
    same = (files.c.tenant == blobs.c.tenant) & (files.c.hash == blobs.c.hash)
    return select(files, blobs.c.key, blobs.c.num_bytes).join_from(files, blobs, same)


def _file(row: Row[Any]) -> File:
    fields = row._asdict()
    content = Stored(*(fields.pop(name) for name in ("key", "num_bytes", "hash")))
    return File(**fields, content=content)
