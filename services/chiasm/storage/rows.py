"""What the tables have in common: ids, pages and each tenant's use of its quota."""

import re
import secrets
import time
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Column, Select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.asyncio import AsyncConnection

from chiasm.runtime.errors import TooLarge
from chiasm.storage.schema import tenants

ID = re.compile(r"[a-z]+[-_][0-9a-f]{32}")
ROW_BYTES = 1024  # what a row counts against the quota, so that empty files are bounded too


def new_id(prefix: str) -> str:
    """Later ids sort after earlier ones."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def as_id(text: str) -> str:
    """A client's text may hold what PostgreSQL refuses. The empty id matches no row."""
    return text if ID.fullmatch(text) else ""


def now() -> int:
    return int(time.time())


@dataclass(frozen=True)
class Account:
    """A tenant, as storage knows it."""

    name: str
    quota: int

    def refusal(self) -> TooLarge:
        return TooLarge(
            f"This would exceed your storage quota of {self.quota:,} bytes. Delete some files.",
            code="storage_quota_exceeded",
        )


@dataclass(frozen=True)
class Page:
    limit: int
    after: str = ""
    is_ascending: bool = False

    def of(self, query: Select[Any], key: Column[str]) -> Select[Any]:
        """It asks for one more row than the limit, which tells whether there are more."""
        if self.after:
            after = as_id(self.after)
            query = query.where(key > after if self.is_ascending else key < after)
        return query.order_by(key if self.is_ascending else key.desc()).limit(self.limit + 1)


async def charge(connection: AsyncConnection, tenant: str, num_bytes: int) -> int:
    """Adds to the tenant's use, and returns the total. Its row is locked from here on."""
    insert = postgresql.insert if connection.dialect.name == "postgresql" else sqlite.insert
    more = {"used_bytes": tenants.c.used_bytes + num_bytes}
    statement = insert(tenants).values(name=tenant, used_bytes=num_bytes)
    statement = statement.on_conflict_do_update(index_elements=["name"], set_=more)
    return int((await connection.execute(statement.returning(tenants.c.used_bytes))).scalar_one())
