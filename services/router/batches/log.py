"""The log of a batch that has not ended. It is why each line is answered exactly once.

`work/ID/log/N` is the batch's state after its Nth change, with the answers that the change added. Only one write of
each N can succeed. So when a router claims a batch by writing the next entry, its former router can add no more.

`leases/ID` is a recent state, which the batch's router writes again every few seconds. It says where to start reading
the log, and whether that router is alive. If it is wrong, the only loss is time.
"""

from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from baton.router.batches.records import Batch
from baton.router.batches.storage import Storage, StorageFailed, in_order
from baton.state.usage import Entry


class Lost(Exception):
    """Another router has claimed the batch, or has ended it."""


class Answers(NamedTuple):
    """The answers to some lines, as they will stand in the output file and the error file."""

    numbers: Sequence[int] = ()
    usage: Sequence[Entry] = ()
    outputs: bytes = b""
    errors: bytes = b""


class _Head(msgspec.Struct):
    """The first line of an entry. The outputs follow it, and then the errors."""

    batch: Batch
    numbers: Sequence[int]
    usage: Sequence[Entry]
    output_bytes: int


NO_ANSWERS = Answers()


def input_path(batch_id: str) -> str:
    return f"work/{batch_id}/input"


async def read_lease(storage: Storage, batch_id: str) -> Batch | None:
    found = await storage.get(f"leases/{batch_id}")
    return msgspec.json.decode(found, type=Batch) if found else None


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
        while entry := await self._read(self.batch.number + 1):
            self.batch = entry[0]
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

    async def answers(self) -> AsyncIterator[tuple[int, Answers]]:
        """Yields the number and the answers of each entry."""
        async for entry in in_order(self._read, range(1, self.batch.number + 1)):
            if entry is None:
                raise Lost
            yield entry[0].number, entry[1]

    async def renew_lease(self) -> None:
        await self._storage.put(f"leases/{self.batch.id}", msgspec.json.encode(self.batch))

    async def delete(self) -> None:
        await self._storage.delete(self._path(0))  # first, for `append`
        await self._storage.delete_folder(f"work/{self.batch.id}")
        await self._storage.delete(f"leases/{self.batch.id}")

    def _path(self, number: int) -> str:
        return f"work/{self.batch.id}/log/{number}"

    async def _read(self, number: int) -> tuple[Batch, Answers] | None:
        if not (entry := await self._storage.get(self._path(number))):
            return None
        first, _, rest = entry.partition(b"\n")
        head = msgspec.json.decode(first, type=_Head)
        return head.batch, Answers(head.numbers, head.usage, rest[: head.output_bytes], rest[head.output_bytes :])


def _encode(batch: Batch, answers: Answers) -> bytes:
    head = _Head(batch, answers.numbers, answers.usage, len(answers.outputs))
    return b"".join((msgspec.json.encode(head), b"\n", answers.outputs, answers.errors))
