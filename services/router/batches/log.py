"""The log of a batch that has not ended. It is why each line is answered exactly once.

`work/ID/log/N` is the batch's state after its Nth change, with the answers that the change added. Only one write of
each N can succeed. So when a router claims a batch by writing the next entry, its former router can add no more.

`leases/ID` is a recent state, which the batch's router writes again every few seconds. It says where to start reading
the log, and whether that router is alive. If it is wrong or damaged, the only loss is time.

A damaged entry counts as one that changed nothing, so the lines whose answers it had run again.
"""

import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from baton.router.batches.records import Batch, Outcome
from baton.router.batches.storage import Storage, StorageFailed, decoded, in_order
from baton.state.usage import Entry

logger = logging.getLogger(__name__)


class Lost(Exception):
    """Another router has claimed the batch, or has ended it."""


class Answers(NamedTuple):
    """The answers to some lines, as they will stand in the output file and the error file."""

    numbers: Sequence[int] = ()
    usage: Sequence[Entry] = ()
    outputs: bytes = b""
    errors: bytes = b""
    counts: Mapping[Outcome, int] = {}


class _Head(msgspec.Struct):
    """The first line of an entry. The outputs follow it, and then the errors."""

    batch: Batch
    numbers: Sequence[int]
    usage: Sequence[Entry]
    output_bytes: int
    counts: Mapping[Outcome, int] = {}  # of this entry's answers


NO_ANSWERS = Answers()
_BATCH, _HEAD = msgspec.json.Decoder(Batch), msgspec.json.Decoder(_Head)


def input_path(batch_id: str) -> str:
    return f"work/{batch_id}/input"


def lease_path(batch_id: str) -> str:
    return f"leases/{batch_id}"


async def read_lease(storage: Storage, batch_id: str) -> Batch | None:
    """The batch's first state stands in for a lease that is damaged."""
    if (found := await storage.get(path := lease_path(batch_id))) is None:
        return None
    if batch := decoded(_BATCH, found, path):
        return batch
    first = await storage.get(path := _entry_path(batch_id, 0))
    return entry[0] if first and (entry := _decode(first, path)) else None


class BatchLog:
    def __init__(self, storage: Storage, batch: Batch) -> None:
        """`batch` is any state that the batch has had."""
        self.batch = batch
        self._storage = storage

    async def begin(self) -> None:
        await self._storage.put(self._path(0), _encode(self.batch, NO_ANSWERS))
        await self.renew_lease()

    async def exists(self) -> bool:
        return await self._storage.size(self._path(0)) is not None

    async def catch_up(self) -> Batch:
        while (found := await self._storage.get(path := self._path(number := self.batch.number + 1))) is not None:
            entry = _decode(found, path)
            self.batch = entry[0] if entry else replace(self.batch, number=number)
        return self.batch

    async def append(self, change: Callable[[Batch], Batch | None], answers: Answers = NO_ANSWERS) -> None:
        """Applies `change` to the latest state, however many others write at once. It returns None to do nothing."""
        while changed := change(self.batch):
            changed = replace(changed, number=self.batch.number + 1)
            if await self._storage.create(self._path(changed.number), _encode(changed, answers)):
                if not await self.exists():  # the number was free only because the log has been deleted
                    raise Lost
                self.batch = changed
                return
            if (await self.catch_up()).number < changed.number:  # a network volume may hide a new file for a time
                raise StorageFailed("an entry of a batch's log exists, but cannot be read")

    async def answers(self) -> AsyncIterator[tuple[int, Answers | None]]:
        """Yields the number of each entry, and its answers unless it is damaged."""

        async def read(number: int) -> tuple[int, Answers | None]:
            if (found := await self._storage.get(path := self._path(number))) is None:
                raise Lost
            return number, entry[1] if (entry := _decode(found, path)) else None

        async for each in in_order(read, range(1, self.batch.number + 1)):
            yield each

    async def renew_lease(self) -> None:
        await self._storage.put(lease_path(self.batch.id), msgspec.json.encode(self.batch))

    async def delete(self) -> None:
        await self._storage.delete(self._path(0))  # first, for `append`
        await self._storage.delete_folder(f"work/{self.batch.id}")
        await self._storage.delete(lease_path(self.batch.id))

    def _path(self, number: int) -> str:
        return _entry_path(self.batch.id, number)


def _entry_path(batch_id: str, number: int) -> str:
    return f"work/{batch_id}/log/{number}"


def _encode(batch: Batch, answers: Answers) -> bytes:
    head = _Head(batch, answers.numbers, answers.usage, len(answers.outputs), answers.counts)
    return b"".join((msgspec.json.encode(head), b"\n", answers.outputs, answers.errors))


def _decode(entry: bytes, path: str) -> tuple[Batch, Answers] | None:
    first, _, rest = entry.partition(b"\n")
    if not (head := decoded(_HEAD, first, path)):
        return None
    if rest.count(b"\n") < len(head.numbers):
        logger.error("%s in the file store is damaged: it is cut short", path)
        return None
    outputs, errors = rest[: head.output_bytes], rest[head.output_bytes :]
    return head.batch, Answers(head.numbers, head.usage, outputs, errors, head.counts)
