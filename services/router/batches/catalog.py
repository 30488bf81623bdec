"""Each caller's files and batches: `callers/OWNER/records/ID`, and `callers/OWNER/contents/ID` if it has content."""

import re
import time
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

import msgspec

from baton.router.batches.records import ID_DIGITS, Batch, File, age_of
from baton.router.batches.storage import Content, Storage, decoded, in_order

# Content is written before its record. If it still has none after this long, its router died between the two.
ORPHAN_SECONDS = 86400

_ID = re.compile(rf"[a-z]+[-_][0-9a-f]{{{ID_DIGITS}}}")
_DECODER = msgspec.json.Decoder(File | Batch)


class Stored(NamedTuple):
    size: int
    records: int


def is_id(text: str, prefix: str = "") -> bool:
    return text.startswith(prefix) and bool(_ID.fullmatch(text))


def content_path(owner: str, id: str) -> str:
    return f"callers/{owner}/contents/{id}"


def _record_path(owner: str, id: str) -> str:
    return f"callers/{owner}/records/{id}"


class Catalog:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    async def load(self, owner: str, id: str) -> File | Batch | None:
        """`id` may be any text from a client. What has expired is gone at once, even before it is deleted."""
        record = await self._read(owner, id) if is_id(id) else None
        return record if record and record.kept_until > time.time() else None

    async def ids(self, owner: str, prefix: str = "", folder: str = "records") -> list[str]:
        """Returns the newest first."""
        names = [each["path"].rpartition("/")[2] async for each in self._storage.listed(f"callers/{owner}/{folder}")]
        return sorted((name for name in names if is_id(name, prefix)), reverse=True)

    async def load_each(self, owner: str, ids: Sequence[str]) -> AsyncIterator[File | Batch]:
        async for record in in_order(lambda id: self.load(owner, id), ids):
            if record:
                yield record

    async def save(self, record: File | Batch) -> None:
        await self._storage.put(_record_path(record.owner, record.id), msgspec.json.encode(record))

    async def save_if_new(self, record: Batch) -> None:
        await self._storage.create(_record_path(record.owner, record.id), msgspec.json.encode(record))

    async def save_content(self, owner: str, id: str, content: Content) -> int:
        """Returns its size."""
        await self._storage.put(path := content_path(owner, id), content)
        return await self._storage.size(path) or 0

    async def delete(self, owner: str, id: str) -> None:
        await self._storage.delete(_record_path(owner, id), content_path(owner, id))

    async def stored(self, owner: str) -> Stored:
        size = records = 0
        async for each in self._storage.listed(f"callers/{owner}"):
            size += each["size"]
            records += "/records/" in each["path"]
        return Stored(size, records)

    async def delete_expired(self, owner: str) -> None:
        ids = await self.ids(owner)
        async for record in in_order(lambda id: self._read(owner, id), ids):
            if record and record.kept_until <= time.time():
                await self.delete(owner, record.id)
        for id in set(await self.ids(owner, folder="contents")).difference(ids):
            if age_of(id) > ORPHAN_SECONDS and not await self._read(owner, id):
                await self.delete(owner, id)

    async def _read(self, owner: str, id: str) -> File | Batch | None:
        found = await self._storage.get(path := _record_path(owner, id))
        return None if found is None else decoded(_DECODER, found, path)
