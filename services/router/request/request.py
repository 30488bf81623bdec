"""One call from a client: its sequences, its record, and the one place where it ends."""

import asyncio
import functools
import logging
import random
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from baton.common.budget import Budget
from baton.common.errors import RequestError
from baton.common.service_tier import ServiceTier
from baton.common.settings import RouterSettings
from baton.common.tasks import Tasks
from baton.frontend.interface import Decoded, Prompt
from baton.router.pool.mixes import NO_ADAPTERS, Selection
from baton.router.pool.pool import Pool
from baton.router.request.allowance import Allowance
from baton.router.request.caller import Caller
from baton.router.request.delivery import Mailbox
from baton.router.request.dispatch import Dispatch
from baton.router.request.journal import Journal
from baton.router.request.meter import Meter
from baton.router.request.recorder import Recorder, Telemetry
from baton.router.request.sequence import Sequence
from baton.router.request.tally import Tally
from baton.router.request.targets import NO_TARGETS, OwnTargets
from baton.state.records import Record, State
from baton.state.responses import Responses
from baton.state.store import Store
from baton.state.token_buckets import Bucket, TokenBuckets
from baton.state.token_logs import OwnedLog, TokenLogs
from baton.state.usage import Entry, UsageLedger

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Call:
    """What the router keeps of a client's message."""

    caller: Caller
    request_id: str
    body_digest: str
    pool: Pool
    adapters: Selection = NO_ADAPTERS
    traceparent: str = ""
    client_request_id: str = ""
    own_targets: OwnTargets = NO_TARGETS
    service_tier: ServiceTier = ServiceTier.DEFAULT
    leaves_half: bool = False  # of its team's tokens a minute, for the team's other calls
    is_counted: bool = True  # if not, whoever made the call puts `Request.usage` in the ledger


@dataclass(frozen=True, slots=True)
class Shared:
    """What the requests of one router have in common."""

    router_id: str
    settings: RouterSettings
    telemetry: Telemetry
    store: Store
    token_logs: TokenLogs
    responses: Responses
    buckets: TokenBuckets
    ledger: UsageLedger
    tasks: Tasks  # for work that outlives its request
    live: dict[str, "Request"] = field(default_factory=dict)  # the running requests that have a record


class StartOver(RequestError):
    """Ends a request that its client has had nothing of, so that another version of the model can answer it."""

    def __init__(self) -> None:
        super().__init__(503, "the request's version of the model has been replaced")


class Request:
    def __init__(self, shared: Shared, call: Call, owned_log: OwnedLog | None, earlier: Record | None) -> None:
        """`earlier` is the record that it had before it was resumed, or started over."""
        self.id = owned_log.head.request_id if owned_log else call.request_id
        self.pool = call.pool
        self.owned_log = owned_log
        self.first_called = owned_log.head.local_time if owned_log else None
        self.service_tier = call.service_tier.capped_by(call.caller.service_tier)
        self.budget = Budget(shared.settings)
        self.cache = call.caller.cache
        self.mix = call.adapters.mix
        limit = call.caller.tokens_per_minute
        bucket = Bucket(shared.buckets, call.caller.label, limit, leaves_half=call.leaves_half) if limit else None
        self.meter = Meter(bucket, shared.tasks) if bucket else None
        self.error: RequestError | None = None
        self.ended = asyncio.Event()
        self.on_end: Callable[[], None] | None = None
        self.on_state: Callable[[State], None] | None = None  # hears of each state of its record
        self.recorder: Recorder | None = None  # from the first prompt on: a call that generates nothing has no record
        self._shared = shared
        self._call = call
        self._turn = asyncio.Lock()
        self._earlier = earlier
        self._arrived = time.monotonic()
        self._sequences: list[Sequence] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._journal = Journal(shared.token_logs, owned_log) if owned_log else None
        self._id_source = random.Random(owned_log.head.id_seed) if owned_log else None

    @property
    def block_size(self) -> int:
        snapshot = self.pool.fleet.snapshot
        return snapshot.usual_cache.block_size if snapshot.by_slot else 0

    @property
    def has_new_outputs(self) -> bool:
        """Whether the API layer has had an output that no earlier call stored."""
        return bool(self._journal and self._journal.has_read_new)

    @property
    def usage(self) -> Entry | None:
        """What the call has used, once it has ended. None if it had no output."""
        entry = self.recorder.tally.taken if self.recorder else None
        return entry if entry and any(entry.counts) else None

    def start(self, prompt: Prompt) -> AsyncGenerator[Decoded, None]:
        if self.ended.is_set():
            raise self.error or RequestError(499, "the request has ended")
        recorder = self.recorder or self._open_record()
        recorder.record.prompt_tokens += len(prompt.log.prompt_token_ids)
        mailbox, position = Mailbox(prompt.decoder), len(self._sequences)
        deliver = functools.partial(self._journal.deliver, position) if self._journal else mailbox.deliver
        allowance = self.meter.expect(prompt.log) if self.meter else None
        sequence = Sequence(prompt, position, recorder, allowance.watching(deliver) if allowance else deliver)
        self._sequences.append(sequence)
        self.spawn(self._serve(sequence, prompt, allowance))
        return self._journal.read(sequence.position) if self._journal else mailbox.read()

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
        if self.on_end:
            self.on_end()
        for task in self._tasks:
            task.cancel()
        if self.recorder:
            if isinstance(error, StartOver):
                self._take_back(self.recorder)
            else:
                self._settle(self.recorder)
                self.recorder.close(error, self.pool.outcomes)
            self.recorder.placed.set()
            if self._shared.live.get(self.id) is self:
                del self._shared.live[self.id]

    def count_usage(self) -> None:
        """Puts what is new in the ledger. A journal does that itself, in the same write as the tokens."""
        if self.recorder and not self._journal and (entry := self.recorder.tally.take()) and self._call.is_counted:
            self._shared.ledger.add(entry)

    def random_bits(self) -> int | None:
        return self._id_source.getrandbits(128) if self._id_source else None

    def will_store(self, *, is_asked: bool) -> bool:
        if self._shared.store.is_configured:
            self._shared.store.require_room()
        elif is_asked:
            raise RequestError(400, "store needs Redis, and this router was started without --redis", param="store")
        return self._shared.store.is_configured

    async def load_response(self, response_id: str) -> bytes | None:
        return await self._shared.responses.load(self._call.caller, response_id)

    async def save_response(self, response_id: str, response: bytes) -> None:
        try:
            await self._shared.responses.save(self._call.caller, response_id, response)
        except RequestError as error:
            self.end(error)

    async def _serve(self, sequence: Sequence, prompt: Prompt, allowance: Allowance | None) -> None:
        if self._journal:
            await self._journal.replay(sequence, self.pool, prompt.log)
        if sequence.is_finished:
            sequence.recorder.placed.set()
            return

        def dispatch() -> Awaitable[None]:
            call, retries = self._call, self._shared.settings.max_retries
            return Dispatch(call.pool, sequence, call.caller.tenant, call.body_digest, self._turn, retries).serve()

        await (allowance.spend(sequence, dispatch) if allowance else dispatch())

    def _settle(self, recorder: Recorder) -> None:
        sequences, self._sequences = self._sequences, []
        prompt_tokens = sum(each.prompt_tokens for each in sequences if each.was_placed)
        output_tokens = sum(each.new_tokens for each in sequences)
        recorder.count_spending(prompt_tokens, output_tokens)
        self.count_usage()
        if self.meter:
            self.meter.settle(prompt_tokens + output_tokens)

    def _take_back(self, recorder: Recorder) -> None:
        """Nobody pays for work that is done again."""
        recorder.span.end("started over")
        if (used := self.usage) and self._call.is_counted:
            recorder.tally.withdraw(used)
            (refund := recorder.tally.taken).add(used, sign=-1)
            self._shared.ledger.add(refund)
        if self.meter:
            self.meter.settle(0)

    def _open_record(self) -> Recorder:
        shared, call = self._shared, self._call
        epoch = self.owned_log.epoch if self.owned_log else 0
        if self._earlier:
            record = self._earlier.resumed(shared.router_id, epoch)
        else:
            record = Record(self.id, call.caller.name, shared.router_id, time.time(), epoch)
        record.model, record.caller_name = call.pool.name, call.caller.label
        record.model_version = (self.owned_log and self.owned_log.model_version) or call.pool.version
        record.adapters, record.service_tier = dict(call.adapters.scales), self.service_tier
        tally = Tally(record, has_stored_outputs=bool(self.owned_log and self.owned_log.entries))
        self.recorder = Recorder(
            shared.telemetry, record, tally, call.pool.series, call.traceparent, self._arrived, call.own_targets
        )
        if self.on_state:
            self.recorder.on_state = self.on_state
            self.on_state(record.state)
        if call.client_request_id:
            self.recorder.note_client_id(call.client_request_id)
        shared.live[self.id] = self
        if self._journal:
            self.spawn(self._journal.keep_storing(tally))
        return self.recorder

    def _task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, RequestError):
            self.end(error)
        elif error:
            logger.error("A request failed in the router", exc_info=error, extra={"request_id": self.id})
            self.end(RequestError(500, "the router failed; its log has the cause"))
