"""One call from a client: its runs, its record, and the one place where it ends."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import AsyncGenerator, Coroutine
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from baton.common.budget import Budget
from baton.common.errors import RequestError
from baton.engine.interface import Decoded, Prompt
from baton.router.account import Account
from baton.router.journal import Journal
from baton.router.mailbox import Mailbox
from baton.router.run import Run
from baton.router.suspects import Suspicion
from baton.state.records import Record
from baton.state.store import RedisAway
from baton.state.token_logs import Lease

if TYPE_CHECKING:
    from baton.router.core import Router

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Caller:
    name: str  # whose records and responses it may see
    credential: str  # a digest of the key that it sent, checked or not; scopes Idempotency-Key and the queue
    is_admin: bool = False
    sees_all: bool = False


@dataclass(frozen=True, slots=True)
class Call:
    """What the router keeps of a client's message."""

    caller: Caller
    request_id: str
    body_digest: str
    traceparent: str = ""
    client_request_id: str = ""


class Exchange:
    def __init__(self, router: "Router", call: Call, lease: Lease | None, earlier: Record | None) -> None:
        """`earlier` is the record that a resumed request had."""
        self.id = lease.head.request_id if lease else call.request_id
        self.lease = lease
        self.budget = Budget(router.settings)
        self.error: RequestError | None = None
        self.ended = asyncio.Event()
        self.account: Account | None = None  # from the first prompt on: a call that generates nothing has no record
        self._router = router
        self._call = call
        self._suspicion = Suspicion(call.body_digest)
        self._earlier = earlier
        self._arrived = time.monotonic()
        self._prompts = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._journal = Journal(router.token_logs, lease) if lease else None
        self._id_source = random.Random(lease.head.id_seed) if lease else None

    @property
    def block_size(self) -> int:
        snapshot = self._router.fleet.snapshot
        return snapshot.usual_cache.block_size if snapshot.by_slot else 0

    @property
    def has_new_outputs(self) -> bool:
        """Whether the API layer has had an output that no earlier call stored."""
        return bool(self._journal and self._journal.has_read_new)

    def start(self, prompt: Prompt) -> AsyncGenerator[Decoded, None]:
        if self.error:
            raise self.error
        account = self.account or self._open_account()
        account.record.prompt_tokens += len(prompt.log.prompt_token_ids)
        mailbox = Mailbox(prompt.decoder)
        run = Run(prompt, self._prompts, account, mailbox.deliver)
        self._prompts += 1
        self.spawn(self._serve(run))
        return self._journal.read(run.position) if self._journal else mailbox.read()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """The task lives no longer than the call, and its failure ends the call."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._task_done)
        if self.ended.is_set():
            task.cancel()

    def end(self, error: RequestError | None) -> None:
        """Only the first call counts."""
        if self.ended.is_set():
            return
        self.error = error
        self.ended.set()
        for task in self._tasks:
            task.cancel()
        if self.account:
            self.account.close(error)
            self.account.placed.set()
            if self._router.exchanges.get(self.id) is self:
                del self._router.exchanges[self.id]

    def random_bits(self) -> int | None:
        return self._id_source.getrandbits(128) if self._id_source else None

    async def load_response(self, response_id: str) -> bytes | None:
        return await self._router.responses.load(self._call.caller.name, response_id)

    async def save_response(self, response_id: str, response: bytes) -> None:
        with contextlib.suppress(RedisAway):  # the reply itself must not fail for it
            await self._router.responses.save(self._call.caller.name, response_id, response)

    async def _serve(self, run: Run) -> None:
        if self._journal:
            await self._journal.attach(run)
        if run.is_finished:
            run.account.placed.set()
        else:
            await self._router.flow.serve(run, self._call.caller.credential, self._suspicion)

    def _open_account(self) -> Account:
        router = self._router
        record = Record(self.id, self._call.caller.name, router.id, time.time(), self.lease.epoch if self.lease else 0)
        if self._earlier:
            record = self._earlier.resumed(router.id, record.epoch)
        self.account = Account(router.books, record, self._call.traceparent, self._arrived)
        self.account.name(client_request_id=self._call.client_request_id)
        router.exchanges[self.id] = self
        if self._journal:
            self.spawn(self._journal.keep_storing())
        return self.account

    def _task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, RequestError):
            self.end(error)
        elif error:
            logger.error("A request failed in the router", exc_info=error, extra={"request_id": self.id})
            self.end(RequestError(500, "the router failed; its log has the cause"))
