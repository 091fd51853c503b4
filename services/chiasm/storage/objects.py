"""Bytes, in a folder or a bucket.

An object is kept as parts, `STORE/KEY.0` and on, each written in one piece. So an upload that dies
leaves only ordinary objects, which a sweep can list, and no multipart upload that S3 would hide.
"""

import asyncio
import logging
import os
import secrets
import time
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from blake3 import blake3
from obstore.exceptions import BaseError
from obstore.store import LocalStore, from_url

from chiasm.runtime.errors import StartupError, StorageUnavailable
from chiasm.runtime.settings import MIB

log = logging.getLogger(__name__)

PART_BYTES = 4 * MIB  # part of the stored format
# No object is written for longer, so an older one without a row will never get one.
MAX_WRITE_S = 3600
RETRIES = {"max_retries": 2, "retry_timeout": timedelta(seconds=10)}


@dataclass(frozen=True)
class Stored:
    key: str
    num_bytes: int
    hash: str = ""  # BLAKE3, in hex

    @property
    def part_names(self) -> list[str]:
        return [f"{self.key}.{n}" for n in range(-(-self.num_bytes // PART_BYTES))]


class Objects:
    def __init__(self, place: Path | str) -> None:
        """Takes a folder or a URL. Call `open` before anything else."""
        self.store_id = ""
        self._folder = place if isinstance(place, Path) else None
        self._store: Any = None
        if isinstance(place, str):
            if not place.startswith("s3://"):
                raise StartupError("--object-store-url must begin with s3://")
            # obstore would fail each call to an AWS_ENDPOINT_URL of http://, and name no cause.
            os.environ.setdefault("AWS_ALLOW_HTTP", "true")
            try:
                self._store = from_url(place, retry_config=RETRIES)  # type: ignore[call-overload]
            except (BaseError, ValueError) as error:
                raise StartupError(f"--object-store-url: {str(error).splitlines()[0]}") from None

    def open(self, store_id: str) -> None:
        self.store_id = store_id
        if self._folder:
            with _failing_clearly():
                self._folder.mkdir(0o700, exist_ok=True)
                self._store = LocalStore(self._folder)

    async def write(self, pieces: AsyncIterable[bytes]) -> Stored:
        """Stores the bytes under a new key. If that fails, it removes what it has written."""
        key, hasher, buffer, num_parts = secrets.token_hex(16), blake3(), bytearray(), 0
        deadline = time.monotonic() + MAX_WRITE_S

        async def put(part: bytes) -> None:
            nonlocal num_parts
            path, num_parts = f"{self.store_id}/{key}.{num_parts}", num_parts + 1
            with _failing_clearly():
                await self._store.put_async(path, part, use_multipart=False)
                await asyncio.to_thread(self._finish, path, part, hasher)
                if time.monotonic() > deadline:
                    raise TimeoutError("an object took too long to write")

        try:
            async for piece in pieces:
                buffer += piece
                while len(buffer) >= PART_BYTES:
                    await put(bytes(buffer[:PART_BYTES]))
                    del buffer[:PART_BYTES]
            size = num_parts * PART_BYTES + len(buffer)
            if buffer:
                await put(bytes(buffer))
        except Exception:
            await self.discard([Stored(key, num_parts * PART_BYTES)])
            raise
        return Stored(key, size, hasher.hexdigest())

    def _finish(self, path: str, part: bytes, hasher: blake3) -> None:
        hasher.update(part)
        if self._folder:  # obstore leaves it in the kernel's cache
            for written in (self._folder / path, self._folder / self.store_id, self._folder):
                handle = os.open(written, os.O_RDONLY)
                try:
                    os.fsync(handle)
                finally:
                    os.close(handle)

    async def write_bytes(self, data: bytes) -> Stored:
        async def pieces() -> AsyncIterator[bytes]:
            yield data

        return await self.write(pieces())

    async def read(self, stored: Stored) -> AsyncIterator[bytes]:
        for number, name in enumerate(stored.part_names):
            with _failing_clearly():
                found = await self._store.get_async(f"{self.store_id}/{name}")
                part = bytes(await found.bytes_async())
                if len(part) != min(PART_BYTES, stored.num_bytes - number * PART_BYTES):
                    raise OSError(f"the object {name} has the wrong size")
            yield part

    async def read_bytes(self, stored: Stored) -> bytes:
        return b"".join([part async for part in self.read(stored)])

    async def discard(self, objects: Iterable[Stored]) -> None:
        """Removes objects that have no row. What cannot be removed now is left to the sweep."""
        with suppress(StorageUnavailable):
            await self.delete(name for stored in objects for name in stored.part_names)

    async def delete(self, part_names: Iterable[str]) -> None:
        for name in part_names:
            with _failing_clearly(), suppress(FileNotFoundError):
                await self._store.delete_async(f"{self.store_id}/{name}")

    async def parts_before(self, moment: float) -> AsyncIterator[list[str]]:
        """The names of all parts that were written before then, some at a time."""
        with _failing_clearly():
            if self._folder:
                await asyncio.to_thread(self._remove_drafts, self._folder / self.store_id, moment)
            async for listed in self._store.list(self.store_id, chunk_size=500):
                old = (meta for meta in listed if meta["last_modified"].timestamp() < moment)
                yield [meta["path"].rpartition("/")[2] for meta in old]

    @staticmethod
    def _remove_drafts(folder: Path, moment: float) -> None:
        """obstore writes a file under another name first, and does not list those."""
        for draft in folder.glob("*#*"):
            with suppress(FileNotFoundError):
                if draft.stat().st_mtime < moment:
                    draft.unlink()


@contextmanager
def _failing_clearly() -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError) as error:
        log.warning("the object store failed: %s", str(error).partition("\n")[0])
        raise StorageUnavailable("The object store is down or full. Try again later.") from None
