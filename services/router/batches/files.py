"""The files of all callers, and the limit on what each may store."""

import time
from collections.abc import AsyncIterator, Callable

from baton.common.errors import RequestError
from baton.common.settings import RouterSettings
from baton.common.sizes import format_size
from baton.router.batches.catalog import Catalog, Stored, content_path
from baton.router.batches.records import FILE_PREFIX, File, new_id
from baton.router.batches.storage import Content, Storage

_USUAL_MOST_BYTES = 20 << 30
_MOST_RECORDS = 100_000


class Files:
    def __init__(self, storage: Storage, settings: RouterSettings, running_bytes: Callable[[str], int]) -> None:
        """`running_bytes` gives what a caller's running batches hold."""
        self.catalog = Catalog(storage)
        self._storage = storage
        self._running_bytes = running_bytes
        self._most_bytes = settings.max_files_size or settings.max_stored_size or _USUAL_MOST_BYTES
        self._retention_seconds = settings.file_retention_seconds

    def lifetime(self, asked_seconds: int | None) -> int:
        return min(asked_seconds or self._retention_seconds, self._retention_seconds)

    async def upload(self, owner: str, filename: str, content: Content, seconds: int | None) -> File:
        file = await self.add(owner, new_id(FILE_PREFIX), filename, "batch", content, self.lifetime(seconds))
        try:
            await self.require_room(owner, 0)  # afterwards, so that uploads at the same time count against each other
        except RequestError:
            await self.catalog.delete(owner, file.id)
            raise
        return file

    async def add(self, owner: str, id: str, filename: str, purpose: str, content: Content, seconds: int) -> File:
        size, now = await self.catalog.save_content(owner, id, content), time.time()
        await self.catalog.save(file := File(id, owner, filename, purpose, size, now, now + seconds))
        return file

    async def find(self, owner: str, id: str, param: str = "id") -> File:
        if isinstance(file := await self.catalog.load(owner, id), File):
            return file
        raise no_such_file(id, param)

    async def content(self, owner: str, id: str) -> tuple[int, AsyncIterator[bytes]]:
        """Returns the size and the chunks of a file or a message batch that has been found."""
        if (size := await self._storage.size(path := content_path(owner, id))) is None:
            raise no_such_file(id)
        return size, self._storage.chunks(path, size)

    def fits(self, owner: str, stored_bytes: int) -> bool:
        return stored_bytes + self._running_bytes(owner) <= self._most_bytes

    async def stored(self, owner: str, size: int = 0) -> Stored:
        """Deletes what has expired if `size` more would not fit. Nothing is ever deleted before its time."""
        stored = await self.catalog.stored(owner)
        if stored.records > _MOST_RECORDS or not self.fits(owner, stored.size + size):
            await self.catalog.delete_expired(owner)
            stored = await self.catalog.stored(owner)
        return stored

    async def require_room(self, owner: str, size: int) -> None:
        stored = await self.stored(owner, size)
        if stored.records > _MOST_RECORDS:
            raise RequestError(413, f"a key may keep {_MOST_RECORDS:,} files and batches; delete some")
        if not self.fits(owner, stored.size + size):
            limit = f"--max-files-size, which is {format_size(self._most_bytes)}"
            raise RequestError(413, f"this would take the key's files and batches over {limit}; delete some files")


def no_such_file(id: str, param: str = "id") -> RequestError:
    return RequestError(404, f"No such File object: {id[:256]}", param=param)
