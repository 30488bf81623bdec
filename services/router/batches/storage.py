"""The folder or bucket of --file-store. A write is atomic, and is on disk when it returns."""

import asyncio
import contextlib
import logging
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeVar

import msgspec
import obstore
from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import LocalStore, from_url

from baton.common.errors import RequestError, StartError, one_line

if TYPE_CHECKING:
    from obstore import ObjectMeta

logger = logging.getLogger(__name__)
T = TypeVar("T")
U = TypeVar("U")
Content = bytes | IO[bytes] | AsyncIterator[bytes]

FORMAT = "baton-files-v1"  # the top folder, so that no version reads or deletes what it does not know

_CALL_SECONDS = 60
_UPLOAD_SECONDS = 3600
_CHUNK_BYTES = 2 << 20
_AT_ONCE = 8
# A slow volume must not hold up the default threads, which prepare ordinary requests.
_THREADS = ThreadPoolExecutor(4, "file-store")
_WHOLE_FILES = ThreadPoolExecutor(1, "whole-files")


class StorageFailed(RequestError):
    def __init__(self, cause: BaseException | str) -> None:
        logger.error("The file store failed: %s", cause if isinstance(cause, str) else one_line(cause))
        super().__init__(503, "the file store failed; the router's log has the cause")


def decoded(decoder: msgspec.json.Decoder[T], content: bytes, path: str) -> T | None:
    """Returns None for a damaged file, which must stop nothing that can do without it."""
    try:
        return decoder.decode(content)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        logger.error("%s in the file store is damaged: %s", path, error)
        return None


async def in_thread(work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_THREADS, work)


async def in_turn(work: Callable[[], T]) -> T:
    """Runs work that parses a whole file. It is one at a time, since each busy thread slows the router's streams."""
    return await asyncio.get_running_loop().run_in_executor(_WHOLE_FILES, work)


async def in_order(fetch: Callable[[T], Awaitable[U]], items: Sequence[T]) -> AsyncIterator[U]:
    """Fetches a few items at a time, since an object store takes long to answer each."""
    for start in range(0, len(items), _AT_ONCE):
        for result in await asyncio.gather(*map(fetch, items[start : start + _AT_ONCE])):
            yield result


class Storage:
    def __init__(self, location: str, cluster: str) -> None:
        top = f"{FORMAT}/{re.sub(r'[^A-Za-z0-9_-]', '_', cluster)}"
        self._folder: Path | None = None
        try:
            if "://" in location.removeprefix("file://"):
                self._store = from_url(f"{location.rstrip('/')}/{top}")
            else:
                self._folder = Path(location.removeprefix("file://")).expanduser().absolute() / top
                self._folder.mkdir(0o770, parents=True, exist_ok=True)
                (self._folder / "drafts").mkdir(exist_ok=True)
                self._store = LocalStore(self._folder)
        except (OSError, ValueError, BaseError) as error:
            raise StartError(f"cannot use --file-store: {one_line(error)}") from None

    async def get(self, path: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            async with _calling():
                return bytes(await (await obstore.get_async(self._store, path)).bytes_async())
        return None

    async def size(self, path: str) -> int | None:
        with contextlib.suppress(FileNotFoundError):
            async with _calling():
                return (await obstore.head_async(self._store, path))["size"]
        return None

    async def chunks(self, path: str, size: int) -> AsyncIterator[bytes]:
        """Each chunk is a call of its own, so a slow reader holds nothing open."""
        for start in range(0, size, _CHUNK_BYTES):
            async with _calling():
                end = min(size, start + _CHUNK_BYTES)
                chunk = await obstore.get_range_async(self._store, path, start=start, end=end)
            yield bytes(chunk)

    @contextlib.asynccontextmanager
    async def opened(self, path: str, size: int) -> AsyncIterator[IO[bytes]]:
        """Yields the object as a local file."""
        folder = self._folder
        with await in_thread(lambda: (folder / path).open("rb") if folder else tempfile.TemporaryFile()) as file:
            if not folder:
                await write_all(self.chunks(path, size), file)
            yield file

    async def put(self, path: str, content: Content) -> None:
        await self._write(path, content, replaces=True)

    async def create(self, path: str, content: bytes) -> bool:
        """Writes the object unless it exists. Of several routers that try, exactly one gets true."""
        try:
            await self._write(path, content, replaces=False)
        except (AlreadyExistsError, FileExistsError):
            return await self.get(path) == content  # the library may have repeated a call that had succeeded
        return True

    async def copy(self, source: str, path: str) -> None:
        """Raises FileNotFoundError without the source."""
        async with _calling():
            await obstore.copy_async(self._store, source, path)
            if folder := self._folder:
                await in_thread(lambda: _sync_folders(folder, path))

    async def listed(self, prefix: str) -> AsyncIterator["ObjectMeta"]:
        pages = obstore.list(self._store, prefix, chunk_size=500)
        while True:
            async with _calling():
                page = await anext(pages, None)
            if page is None:
                return
            for each in page:
                yield each

    async def folders(self, prefix: str) -> list[str]:
        async with _calling():
            found = await obstore.list_with_delimiter_async(self._store, prefix)
        return [path.rpartition("/")[2] for path in found["common_prefixes"]]

    async def delete(self, *paths: str) -> None:
        """Deletes them in this order."""
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                async with _calling():
                    await obstore.delete_async(self._store, path)

    async def delete_folder(self, prefix: str) -> None:
        paths = [each["path"] async for each in self.listed(prefix)] if not self._folder else []
        async with _calling(_UPLOAD_SECONDS):
            if folder := self._folder:
                await in_thread(lambda: shutil.rmtree(folder / prefix, ignore_errors=True))
            else:
                await obstore.delete_async(self._store, paths)

    async def delete_drafts(self) -> None:
        """Deletes the writes that a dead router left unfinished. A bucket needs a lifecycle rule for those."""

        def delete(folder: Path) -> None:
            for draft in (folder / "drafts").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    if draft.stat().st_mtime < time.time() - 2 * _UPLOAD_SECONDS:
                        draft.unlink()

        if folder := self._folder:
            async with _calling():
                await in_thread(lambda: delete(folder))

    async def _write(self, path: str, content: Content, *, replaces: bool) -> None:
        async with _calling(_CALL_SECONDS if isinstance(content, bytes) else _UPLOAD_SECONDS):
            if not (folder := self._folder):
                await obstore.put_async(
                    self._store, path, content, mode="overwrite" if replaces else "create", max_concurrency=2
                )
                return
            draft = f"drafts/{secrets.token_hex(12)}"
            await obstore.put_async(self._store, draft, content, max_concurrency=1)
            await in_thread(lambda: _publish(folder, draft, path, replaces=replaces))


async def write_all(chunks: AsyncIterator[bytes], file: IO[bytes]) -> None:
    """Leaves the file ready to be read from its start."""
    async for chunk in chunks:
        await asyncio.get_running_loop().run_in_executor(_THREADS, file.write, chunk)
    await in_thread(lambda: file.seek(0))


@contextlib.asynccontextmanager
async def _calling(seconds: float = _CALL_SECONDS) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except (FileNotFoundError, FileExistsError, AlreadyExistsError):
        raise
    except (BaseError, OSError) as error:
        raise StorageFailed(error) from None


def _publish(folder: Path, draft: str, path: str, *, replaces: bool) -> None:
    """The library does not sync local files, so a power cut could leave a name without its content."""
    try:
        _sync(folder / draft)
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (os.replace if replaces else os.link)(folder / draft, folder / path)
    finally:
        (folder / draft).unlink(missing_ok=True)
    _sync_folders(folder, path)


def _sync_folders(folder: Path, path: str) -> None:
    for parent in Path(path).parents:
        _sync(folder / parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
