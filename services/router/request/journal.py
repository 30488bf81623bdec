"""Carries a resumable request's outputs to the API layer, by way of Redis.

The API layer gets them one at a time in their stored order, so any router that replays them streams the same events.
"""

import asyncio
import hashlib
import math
from array import array
from collections import defaultdict, deque
from collections.abc import AsyncGenerator

from baton.common.errors import RequestError
from baton.common.tasks import wait_at_most
from baton.frontend.interface import Decoded
from baton.router.pool.pool import Pool
from baton.router.request.sequence import Sequence
from baton.router.request.tally import Tally
from baton.state import usage
from baton.state.store import RedisAway
from baton.state.token_logs import Entry, OwnedLog, TokenLogs
from baton.v1.types_pb2 import Output, TokenLog

_OWNER_CHECK_SECONDS = 0.5
_REDIS_ATTEMPTS = 3
_REPLAYED_AT_ONCE = 64
_CHANGED = "its model, its chat template or its previous response has changed"
_REPLACED = "the version of the model that began it has been replaced"


class Journal:
    def __init__(self, logs: TokenLogs, owned_log: OwnedLog) -> None:
        self._logs = logs
        self._owned_log = owned_log
        self._stored = len(owned_log.entries)
        self._read = 0
        self._unstored: list[Entry] = []
        self._has_unstored = asyncio.Event()
        self._order = deque(entry.prompt for entry in owned_log.entries)  # of the stored outputs that are still unread
        self._unread: defaultdict[int, deque[Decoded | None]] = defaultdict(deque)
        self._unreplayed: defaultdict[int, list[Entry]] = defaultdict(list)
        for entry in owned_log.entries:
            self._unreplayed[entry.prompt].append(entry)
        self._unstored_digests: dict[int, tuple[bytes, Pool]] = {}
        self._turns: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)

    @property
    def has_read_new(self) -> bool:
        return self._read > len(self._owned_log.entries)

    async def replay(self, sequence: Sequence, pool: Pool, log: TokenLog) -> None:
        """Brings a new sequence up to what is stored."""
        entries = self._unreplayed.pop(sequence.position, [])
        written_by, tokens = self._owned_log.model_version, array("q", log.prompt_token_ids).tobytes()
        is_other_version = written_by not in (None, pool.version)
        has_other_prompt = False
        if entries:
            digest = _digest(tokens if entries[0].model_version else pool.model.encode() + tokens)
            has_other_prompt = entries[0].prompt_digest not in (None, digest)
        else:
            self._unstored_digests[sequence.position] = _digest(tokens), pool
        if is_other_version and has_other_prompt:  # its tokenizer may not be able to read the outputs
            raise _cannot_resume(_REPLACED)
        for count, entry in enumerate(entries, 1):
            output = entry.read()
            self._unread[sequence.position].append(sequence.append(output, output.token_ids[:])[0])
            if count % _REPLAYED_AT_ONCE == 0:
                await asyncio.sleep(0)
        if (is_other_version or has_other_prompt) and not sequence.is_finished:
            raise _cannot_resume(_REPLACED if is_other_version else _CHANGED)
        self._call_next()

    def deliver(self, position: int, output: Output, decoded: Decoded | None) -> None:
        self._unread[position].append(decoded)
        output.ClearField("job_id")
        digest, pool = self._unstored_digests.pop(position, (None, None))
        self._unstored.append(Entry(position, output.SerializeToString(), digest, pool.version if pool else None))
        self._has_unstored.set()

    async def read(self, position: int) -> AsyncGenerator[Decoded, None]:
        turn, unread, finished = self._turns[position], self._unread[position], False
        while not finished:
            while not (unread and self._order and self._order[0] == position):
                turn.clear()
                await turn.wait()
            self._read += 1
            if self._read % _REPLAYED_AT_ONCE == 0:
                await asyncio.sleep(0)
            if (decoded := unread.popleft()) is not None:
                finished = decoded.finished
                yield decoded
            # Only now has the API layer taken it, so only now may another prompt's output follow.
            self._order.popleft()
            self._call_next()

    async def keep_storing(self, tally: Tally) -> None:
        """Stores outputs as they come. Raises RequestError if Redis is away, or another call has taken the log over."""
        while True:
            await wait_at_most(self._has_unstored, _OWNER_CHECK_SECONDS)
            self._has_unstored.clear()
            entries, self._unstored = self._unstored, []
            used = tally.take()
            try:
                await self._append(entries, used)
            except RequestError:
                if used:
                    tally.withdraw(used)
                raise
            self._stored += len(entries)
            self._order.extend(entry.prompt for entry in entries)
            self._call_next()

    async def _append(self, entries: list[Entry], used: usage.Entry | None) -> None:
        for attempts_left in reversed(range(_REDIS_ATTEMPTS)):
            try:
                return await self._logs.append(self._owned_log, self._stored, entries, used)
            except RedisAway:
                if not attempts_left:
                    raise
                await asyncio.sleep(0.5)
        return None

    def _call_next(self) -> None:
        if self._order:
            self._turns[self._order[0]].set()


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def _cannot_resume(why: str) -> RequestError:
    return RequestError(410, f"this request cannot be resumed: {why}", retry_after=math.inf)
