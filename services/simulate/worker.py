"""A simulated engine: its steps take what the cost model says."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from baton.scheduling.placement import WorkerView
from baton.scheduling.prefix_index import PrefixIndex
from baton.scheduling.step_plan import Prefill, allot, in_order
from baton.simulate.batch import Batch
from baton.simulate.cache import BlockCache
from baton.simulate.clock import Clock
from baton.simulate.request import Job


class Listener(Protocol):
    def on_chunk(self, job: Job, remaining_tokens: int) -> None: ...
    def on_prefilled(self, job: Job) -> None: ...
    def on_transferred(self, job: Job) -> None: ...
    def on_finished(self, job: Job) -> None: ...


@dataclass(slots=True, eq=False)
class _Prompt:
    job: Job
    queued_at: float
    known_tokens: int
    started: bool = False


@dataclass(slots=True, eq=False)
class _Run:
    """Equal steps, simulated as one event. Only steps that do nothing but decode are repeated."""

    began_at: float
    pause: float  # for transfers, before the first step
    step_seconds: float
    steps: int
    chunks: list[tuple[_Prompt, int]]
    transfers: list[Job]


class Worker:
    def __init__(
        self, view: WorkerView, clock: Clock, index: PrefixIndex, listener: Listener, overlaps_transfers: bool
    ) -> None:
        self.view = view
        self.work_seconds = 0.0  # leaves out each step's fixed cost, which one stream pays as much as a hundred
        self._clock = clock
        self._listener = listener
        self._overlaps_transfers = overlaps_transfers
        self._link_free_at = 0.0
        self._cache = BlockCache(view.kv_total_tokens // view.block_size, index, view.slot)
        self._batch = Batch()
        self._prompts: list[_Prompt] = []
        self._hand_offs: list[Job] = []
        self._joining: list[Job] = []
        self._run: _Run | None = None
        self._awake = self._put_off_prefill = False

    def prefill(self, job: Job) -> None:
        self._prompts.append(_Prompt(job, self._clock.now, self._cached_tokens(job)))
        self._wake()

    def decode(self, job: Job) -> None:
        self._joining.append(job)
        self._wake()

    def receive(self, job: Job) -> None:
        """Fetches the job's blocks from its context worker, then decodes it."""
        if self._overlaps_transfers:
            self._link_free_at = max(self._link_free_at, self._clock.now) + self._transfer(job)
            self._clock.call_at(self._link_free_at, partial(self._land, job))
        else:
            self._land(job)

    def release(self, job: Job, tokens: int) -> None:
        """Leaves the job's first `tokens` in the cache, as its most recent blocks."""
        self._cache.use(job.request.blocks[: tokens // self.view.block_size])

    def _land(self, job: Job) -> None:
        self._hand_offs.append(job)
        self._wake()

    def _cached_tokens(self, job: Job) -> int:
        """The last token is always computed, for its logits."""
        usable = job.request.blocks[: (job.request.prompt_tokens - 1) // self.view.block_size]
        return self._cache.leading_blocks(usable) * self.view.block_size

    def _wake(self) -> None:
        if not self._awake:
            self._awake = True
            self._clock.call_at(self._clock.now, self._begin)
        elif (run := self._run) and run.steps > 1:
            steps = max(1, math.ceil((self._clock.now - run.began_at) / run.step_seconds))
            if steps < run.steps:
                run.steps = steps
                self._clock.call_at(
                    max(self._clock.now, run.began_at + steps * run.step_seconds), partial(self._end, run)
                )

    def _begin(self) -> None:
        batch, cost, now = self._batch, self.view.cost, self._clock.now
        transfers, joining = self._hand_offs, self._hand_offs + self._joining
        self._hand_offs, self._joining = [], []
        pause = 0.0 if self._overlaps_transfers else sum(map(self._transfer, transfers))
        for job in joining:
            batch.add(job)
        if not (batch.streams or self._prompts):
            self._awake = False
            return
        self._put_off_prefill = bool(transfers) and not self._put_off_prefill
        chunks = [] if self._put_off_prefill else self._chunks()
        steps = 1 if chunks or transfers else batch.steps_until_one_ends()
        seconds = cost.decode_seconds(batch.streams, batch.context_tokens + batch.streams * (steps - 1) // 2)
        seconds += sum(cost.prefill_seconds(tokens, prompt.known_tokens) for prompt, tokens in chunks)
        for job in joining:
            if job.first_token_at is not None:
                job.longest_gap = now + pause + seconds - job.first_token_at
        self._run = _Run(now, pause, seconds, steps, chunks, transfers)
        self._clock.call_at(now + pause + steps * seconds, partial(self._end, self._run))

    def _transfer(self, job: Job) -> float:
        job.transferred_tokens = job.request.prompt_tokens - self._cached_tokens(job)
        self.release(job, job.request.prompt_tokens)
        return job.transferred_tokens * self.view.cost.transfer_token

    def _chunks(self) -> list[tuple[_Prompt, int]]:
        if not self._prompts:
            return []
        cost = self.view.cost
        budget = cost.prefill_budget(self.view.gap_target, self._batch.streams, self._batch.context_tokens)
        while True:
            chunks = allot(in_order(map(self._as_prefill, self._prompts), cost), cost, budget)
            # The cache may have changed while a prompt waited, and with it the order.
            surprises = [self._start(prompt) for prompt, _ in chunks if not prompt.started]
            if not any(surprises):
                return chunks

    def _as_prefill(self, prompt: _Prompt) -> Prefill[_Prompt]:
        request, known = prompt.job.request, prompt.known_tokens
        return Prefill(
            prompt, request.priority, known, request.prompt_tokens - known, self._clock.now - prompt.queued_at
        )

    def _start(self, prompt: _Prompt) -> bool:
        """Takes the prompt's cache hit. Returns whether it differs from the one expected."""
        expected = prompt.known_tokens
        prompt.started = True
        prompt.job.cached_tokens = prompt.known_tokens = self._cached_tokens(prompt.job)
        self.release(prompt.job, prompt.known_tokens)
        return prompt.known_tokens != expected

    def _end(self, run: _Run) -> None:
        if run is not self._run:
            return  # it was cut short, and has ended already
        self._run = None
        self.work_seconds += run.pause + run.steps * (run.step_seconds - self.view.cost.step)
        for job in run.transfers:
            self._listener.on_transferred(job)
        for job in self._batch.advance(run.steps, run.pause + run.step_seconds):
            self._listener.on_finished(job)
        for prompt, tokens in run.chunks:
            self._compute(prompt, tokens)
        self._begin()

    def _compute(self, prompt: _Prompt, tokens: int) -> None:
        request, size = prompt.job.request, self.view.block_size
        self._cache.use(request.blocks[prompt.known_tokens // size : (prompt.known_tokens + tokens) // size])
        prompt.known_tokens += tokens
        self._listener.on_chunk(prompt.job, request.prompt_tokens - prompt.known_tokens)
        if prompt.known_tokens == request.prompt_tokens:
            self._prompts.remove(prompt)
            self._listener.on_prefilled(prompt.job)
