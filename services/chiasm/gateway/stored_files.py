"""The stored files that a request names by `file_id`."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import TYPE_CHECKING

from chiasm.gateway.request import Media
from chiasm.runtime.errors import InvalidRequest

if TYPE_CHECKING:  # a gateway without storage spares these imports
    from chiasm.storage.files import File
    from chiasm.storage.storage import Storage

NO_STORAGE = (
    "This server stores nothing. Its operator can turn storage on with --data-dir, or with "
    "--database-url and --object-store-url."
)


class StoredFiles:
    def __init__(self, storage: "Storage | None" = None, tenant: str = "") -> None:
        self._storage, self._tenant = storage, tenant
        self.found: Mapping[str, File] = {}  # by id

    async def look_up(self, media: Sequence[Media]) -> None:
        named = {item.file_id: item for item in media if item.file_id}
        if not (new := [file_id for file_id in named if file_id not in self.found]):
            return
        if not self._storage:
            raise InvalidRequest(NO_STORAGE, code="no_storage").at(named[new[0]].param)
        await self._storage.wait_until_open()
        files = await self._storage.files.find(self._tenant, new)
        self.found = {**self.found, **{file.id: file for file in files}}
        for file_id in new:
            if file_id not in self.found:
                error = InvalidRequest(
                    f"There is no file {file_id[:100]!r}.", code="file_not_found"
                )
                raise error.at(named[file_id].param)

    def read(self, file_hash: bytes) -> AsyncIterator[bytes]:
        assert self._storage
        contents = (file.content for file in self.found.values())
        return self._storage.objects.read(next(c for c in contents if c.hash == file_hash.hex()))
