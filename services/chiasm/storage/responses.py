"""Stored responses. Each holds only its own turn, and names the one before it.

One that has expired or been deleted can no longer be asked for. It is removed once no later turn
needs it.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, field, replace

from blake3 import blake3
from sqlalchemy import ColumnElement, delete, exists, func, insert, literal, select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from chiasm.runtime.errors import Conflict, TooLarge
from chiasm.runtime.settings import MIB
from chiasm.storage.database import Database
from chiasm.storage.files import EXPIRED_AT_ONCE, File, add_file, remove_files
from chiasm.storage.objects import Objects, Stored
from chiasm.storage.rows import ROW_BYTES, Account, as_id, charge, new_id, now
from chiasm.storage.schema import blobs, files, responses

MAX_CHAIN_BYTES = 64 * MIB  # of a conversation's rows, which each of its turns loads
MAX_ATTACHMENTS = 10_000
GRACE_S = 3600  # after its expiry, in which a turn that is under way can still be added to it
FILE_ID = re.compile(
    r'(?<="file_id": ")file-[0-9a-f]{32}'
)  # in JSON, where text has its quotes escaped


@dataclass(frozen=True)
class Response:
    id: str
    tenant: str
    parent_id: str | None
    expires_at: int
    routing_key: str
    input: str  # these three are JSON
    output: str
    fields: str
    chain_bytes: int = 0

    @property
    def num_bytes(self) -> int:
        return ROW_BYTES + len(self.input) + len(self.output) + len(self.fields)


@dataclass
class Attachments:
    """The files that a new response is to hold."""

    contents: dict[str, bytes] = field(default_factory=dict)  # by hash
    ids: dict[str, str] = field(default_factory=dict)  # of their new rows, by hash
    named: set[str] = field(default_factory=set)  # the files that it names by their ids

    def hold(self, file: bytes | str) -> str:
        if isinstance(file, str):
            self.named.add(file)
            return file
        self.contents[file_hash := blake3(file).hexdigest()] = file
        return self.ids.setdefault(file_hash, new_id("file-"))

    @property
    def num_bytes(self) -> int:
        return sum(map(len, self.contents.values()))


class Responses:
    def __init__(self, database: Database, objects: Objects) -> None:
        self._database, self._objects = database, objects

    async def add(self, response: Response, attachments: Attachments, quota: int) -> None:
        account = Account(response.tenant, quota)
        if len(attachments.ids) + len(attachments.named) > MAX_ATTACHMENTS:
            raise TooLarge(f"A response holds at most {MAX_ATTACHMENTS:,} files.")
        written, spare = await self._write_unknown(account, attachments), []
        try:
            async with self._database.transaction() as connection:
                await charge(connection, account.name, response.num_bytes)
                await _insert(connection, await _with_copies(connection, response, attachments))
                for file_hash, file_id in attachments.ids.items():
                    content = written.get(file_hash) or Stored("", 0, file_hash)
                    is_new = await add_file(connection, _held_by(response, file_id, content))
                    if is_new and not content.key:
                        raise Conflict("One of its files was deleted meanwhile.")
                    if not is_new and content.key:  # another request has stored it too
                        spare.append(content)
                if await charge(connection, account.name, 0) > quota:
                    raise account.refusal()
        except (TooLarge, Conflict):  # after any other failure the rows may exist
            await self._objects.discard(written.values())
            raise
        await self._objects.discard(spare)

    async def _write_unknown(self, account: Account, attachments: Attachments) -> dict[str, Stored]:
        if not (contents := attachments.contents):
            return {}
        known = select(blobs.c.hash).where(
            blobs.c.tenant == account.name, blobs.c.hash.in_(contents)
        )
        async with self._database.transaction() as connection:
            unknown = contents.keys() - set(await connection.scalars(known))
            used = await charge(connection, account.name, 0)
        if used + sum(len(contents[file_hash]) for file_hash in unknown) > account.quota:
            raise account.refusal()
        return {name: await self._objects.write_bytes(contents[name]) for name in unknown}

    async def find(self, tenant: str, response_id: str) -> Response | None:
        query = select(responses).where(_is_current(tenant), responses.c.id == as_id(response_id))
        async with self._database.transaction() as connection:
            row = (await connection.execute(query)).first()
        return Response(**row._asdict()) if row else None

    async def chain(self, last: Response) -> list[str]:
        """The input and the output of each turn up to this one, as JSON lists."""
        links = select(responses.c.id, responses.c.parent_id, literal(0).label("depth"))
        chain = links.where(responses.c.id == last.id).cte(recursive=True)
        parents = select(responses.c.id, responses.c.parent_id, chain.c.depth + 1)
        chain = chain.union_all(parents.where(responses.c.id == chain.c.parent_id))
        query = select(responses.c.input, responses.c.output).where(responses.c.id == chain.c.id)
        async with self._database.transaction() as connection:
            rows = (await connection.execute(query.order_by(chain.c.depth.desc()))).all()
        if not rows:
            raise Conflict("The response was deleted just now.")
        return [text for row in rows for text in row]

    async def items(
        self, tenant: str, ids: Collection[str], reserve: Callable[[int], object]
    ) -> list[str]:
        """The input and the output of each of these. `reserve` is first told their size."""
        which = (_is_current(tenant), responses.c.id.in_(ids))
        size = func.sum(func.length(responses.c.input) + func.length(responses.c.output))
        async with self._database.transaction() as connection:
            reserve(await connection.scalar(select(size).where(*which)) or 0)
            query = select(responses.c.input, responses.c.output).where(*which)
            return [text for row in await connection.execute(query) for text in row]

    async def delete(self, response: Response) -> None:
        async with self._database.transaction() as connection:
            own = update(responses).where(responses.c.id == response.id)
            await connection.execute(own.values(expires_at=0))
        await self._remove(response.tenant, response.id)

    async def remove_expired(self) -> None:
        query = select(responses.c.tenant, responses.c.id).where(_is_spent()).limit(EXPIRED_AT_ONCE)
        while True:
            async with self._database.transaction() as connection:
                if not (rows := (await connection.execute(query)).all()):
                    return
            for row in rows:
                await self._remove(*row)

    async def _remove(self, tenant: str, response_id: str | None) -> None:
        """Removes it if nothing needs it, and then likewise the turns before it."""
        while response_id:
            removal = delete(responses).where(responses.c.id == response_id, _is_spent())
            async with self._database.transaction() as connection:
                await charge(connection, tenant, 0)
                if not (row := (await connection.execute(removal.returning(responses))).first()):
                    return
                await charge(connection, tenant, -Response(**row._asdict()).num_bytes)
                unused = await remove_files(connection, tenant, files.c.response_id == row.id)
            await self._objects.discard(unused)
            response_id = row.parent_id


def _is_current(tenant: str) -> ColumnElement[bool]:
    return (responses.c.tenant == tenant) & (responses.c.expires_at > now())


def _is_spent() -> ColumnElement[bool]:
    later = responses.alias()
    is_needed = exists().where(later.c.parent_id == responses.c.id)
    return (responses.c.expires_at <= now() - GRACE_S) & ~is_needed


def _held_by(response: Response, file_id: str, content: Stored) -> File:
    about = ("", "user_data", "application/octet-stream")
    return File(response.tenant, *about, id=file_id, content=content, response_id=response.id)


async def _with_copies(
    connection: AsyncConnection, response: Response, attachments: Attachments
) -> Response:
    """Gives it rows of its own for the files that it names and that other responses hold."""
    if not attachments.named:
        return response
    theirs = select(files.c.id, files.c.hash).where(
        files.c.tenant == response.tenant,
        files.c.id.in_(list(map(as_id, attachments.named))),
        files.c.response_id.is_not(None),
    )
    copies = {}
    for file_id, file_hash in (await connection.execute(theirs)).all():
        copies[file_id] = new_id("file-")
        await add_file(connection, _held_by(response, copies[file_id], Stored("", 0, file_hash)))
    renamed = FILE_ID.sub(lambda found: copies.get(found[0], found[0]), response.input)
    return replace(response, input=renamed)


async def _insert(connection: AsyncConnection, response: Response) -> None:
    before: int | None = 0
    if response.parent_id:
        parent = select(responses.c.chain_bytes).where(responses.c.id == response.parent_id)
        before = await connection.scalar(parent)
    if before is None:
        raise Conflict("The previous response was deleted meanwhile.")
    if (chain_bytes := before + response.num_bytes) > MAX_CHAIN_BYTES:
        raise TooLarge(f"A stored conversation has at most {MAX_CHAIN_BYTES:,} bytes of text.")
    await connection.execute(
        insert(responses).values(asdict(response) | {"chain_bytes": chain_bytes})
    )
