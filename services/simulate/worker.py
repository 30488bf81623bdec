"""A simulated engine: its steps take what the cost model says."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from baton.scheduling.cost import CostModel
from baton.scheduling.deadlines import default_first_token_target
from baton.scheduling.fit import StepWork
from baton.scheduling.flex_plan import stretched_pace
from baton.scheduling.lock_step import GroupLoad, RankLoad
from baton.scheduling.lone_steps import LoneSteps
from baton.scheduling.step_plan import Prefill, StepPlanner, Streams
from baton.scheduling.views import WorkerView
from baton.simulate.batch import Batch
from baton.simulate.cache import BlockCache
from baton.simulate.clock import Clock
from baton.simulate.flex import FlexWork, Line, add_to_step
from baton.simulate.group import Group, Run
from baton.simulate.request import Job


class Listener(Protocol):
    def on_chunk(self, job: Job, remaining_tokens: int) -> None: ...
    def on_prefilled(self, job: Job) -> None: ...
    def on_transferred(self, job: Job) -> None: ...
    def on_finished(self, job: Job) -> None: ...
    def on_flex_step(self) -> None: ...


@dataclass(slots=True, eq=False)
class _Prompt:
    job: Job
    known_tokens: int
    started: bool = False


class Worker:
    def __init__(
        self,
        view: WorkerView,
        group: Group,
        clock: Clock,
        cache: BlockCache,
        tier: BlockCache | None,
        listener: Listener,
        overlaps_transfers: bool,
        first_token_target: float | None,
    ) -> None:
        self.view = view
        self.work_seconds = 0.0  # leaves out each step's fixed cost, which one stream pays as much as a hundred
        self.flex = FlexWork(view)
        self._group = group
        group.ranks.append(self)
        self._clock = clock
        self._listener = listener
        self._overlaps_transfers = overlaps_transfers
        self._first_token_target = first_token_target
        self._link_free_at = self._tier_free_at = 0.0
        self.pause = 0.0  # for the copies that the next step waits for
        self._cache = cache
        self._tier = tier
        self._batch = Batch()
        self._planner = StepPlanner()
        self._lone_steps = LoneSteps()
        self._prompts: list[_Prompt] = []
        self._hand_offs: list[Job] = []
        self._joining: list[Job] = []
        # The step under way.
        self._streams = Streams(0, 0)
        self._joined: list[Job] = []
        self._transfers: list[Job] = []
        self._planned: list[tuple[_Prompt, int]] = []
        self._planned_flex: dict[Line, int] = {}

    def prefill(self, job: Job, pinned_tokens: int = 0) -> None:
        """Starts from what another worker has pinned, or else from its own cache and tier."""
        now, cost, cached = self._clock.now, self.view.cost, self.cached_tokens(job)
        prompt = _Prompt(job, max(cached, pinned_tokens or self._leading_tokens(self._tier, job)))
        self.flex.planner.note_arrival(self._as_prefill(prompt).target_seconds, now)
        if prompt.known_tokens == cached:
            self._queue(prompt)
            return
        prompt.started, job.cached_tokens = True, prompt.known_tokens
        self.release(job, prompt.known_tokens)
        if pinned_tokens:
            job.pulled_tokens = pinned_tokens - cached
            self._read(job.pulled_tokens, partial(self._queue, prompt))
        else:
            job.restored_tokens = prompt.known_tokens - cached
            self._tier_free_at = max(self._tier_free_at, now) + job.restored_tokens * cost.restore_token
            self._clock.call_at(self._tier_free_at, partial(self._queue, prompt))

    def decode(self, job: Job) -> None:
        self._joining.append(job)
        self._group.wake()

    def start_flex(self, line: Line) -> None:
        self.flex.lines.append(line)
        self._group.wake()

    def receive(self, job: Job) -> None:
        """Fetches the job's blocks from its context worker, then decodes it."""
        job.transferred_tokens = job.request.prompt_tokens - self.cached_tokens(job)
        self.release(job, job.request.prompt_tokens)
        self.flex.planner.note_arrival(self.view.gaps.pace, self._clock.now)
        self._read(job.transferred_tokens, partial(self._land, job))

    def release(self, job: Job, tokens: int) -> None:
        """Leaves the job's first `tokens` in the cache, as its most recent blocks."""
        blocks = job.request.blocks[: tokens // self.view.block_size]
        self._cache.use(blocks)
        if self._tier:
            self._tier.use(blocks)

    def cache_reply(self, job: Job) -> int:
        """Puts a running stream's blocks in the cache, and returns how many tokens it has generated."""
        if (tokens := self._batch.output_tokens(job)) is None:
            return 1
        tokens += self._group.steps_done
        self.release(job, job.request.prompt_tokens + tokens - 1)
        return tokens

    def cached_tokens(self, job: Job) -> int:
        return self._leading_tokens(self._cache, job)

    def _leading_tokens(self, cache: BlockCache | None, job: Job) -> int:
        """The last token is always computed, for its logits."""
        usable = job.request.blocks[: (job.request.prompt_tokens - 1) // self.view.block_size]
        return cache.leading_blocks(usable) * self.view.block_size if cache else 0

    def _read(self, tokens: int, then: Callable[[], None]) -> None:
        seconds = tokens * self.view.cost.transfer_token
        if self._overlaps_transfers:
            self._link_free_at = max(self._link_free_at, self._clock.now) + seconds
            self._clock.call_at(self._link_free_at, then)
        else:
            self.pause += seconds
            then()

    def _queue(self, prompt: _Prompt) -> None:
        self._prompts.append(prompt)
        self._group.wake()

    def _land(self, job: Job) -> None:
        self._hand_offs.append(job)
        self._group.wake()

    def take_streams(self) -> RankLoad:
        """Begins a step."""
        self._transfers, self._joined = self._hand_offs, self._hand_offs + self._joining
        self._hand_offs, self._joining = [], []
        for job in self._joined:
            self._batch.add(job)
        begins_at = self._clock.now + self.pause
        waited = max((begins_at - (job.first_token_at or begins_at) for job in self._transfers), default=0.0)
        slack = self.view.gaps.slack(self._batch.lead(self.view.gaps.pace, begins_at), waited)
        self._streams = Streams(self._batch.streams, self._batch.context_tokens, slack)
        tokens = sum(each.job.request.prompt_tokens - each.known_tokens for each in self._prompts)
        longest = self.flex.longest_step(self._streams, self._clock.now)
        return RankLoad.of(self._streams, tokens)._replace(has_flex=bool(self.flex.lines), longest_flex_step=longest)

    def plan(self, group: GroupLoad | None) -> float:
        """Returns how often the step could be repeated, which is infinite for a worker with nothing to do."""
        fit, now = self._group.times.fit, self._clock.now
        cost, streams = group.plan_inputs(fit.at_present, self._streams) if group else (fit.at_present, self._streams)
        self.pause, self._planned, self._planned_flex = 0.0, [], {}
        have_begun = all(prompt.started for prompt in self._prompts)
        if self._prompts:
            is_alone = len(self._prompts) == 1 and not streams.count and not (group and group.prefilling_ranks > 1)
            lone_seconds = self._lone_steps.seconds(cost, now, is_alone=is_alone)
            self._planned = self._chunks(streams, cost, lone_seconds if self._prompts[0].started else 0.0)
        if self.flex.lines and have_begun:
            ending = list(map(self._as_prefill, self._prompts))
            if sum(tokens for _, tokens in self._planned) == sum(each.remaining_tokens for each in ending):
                self._planned_flex = self.flex.plan(self._streams, ending, group, fit, now)
        if self._planned or self._transfers or self.flex.lines:
            return 1
        return self._batch.steps_until_one_ends() if self._batch.streams else math.inf

    def work(self, steps: int) -> StepWork:
        """The mean work of that many steps."""
        batch = self._batch
        work = StepWork(streams=batch.streams, context_tokens=batch.context_tokens + batch.streams * (steps - 1) // 2)
        for prompt, tokens in self._planned:
            work.add(tokens, prompt.known_tokens, decoding=False)
        add_to_step(self._planned_flex, work)
        return work

    def end(self, run: Run) -> None:
        self.work_seconds += run.pause + run.steps * (run.step_seconds - self.view.cost.step)
        for job in self._joined:
            if job.first_token_at is not None:
                job.longest_gap = run.began_at + run.pause + run.step_seconds - job.first_token_at
        for job in self._transfers:
            self._listener.on_transferred(job)
        for job in self._batch.advance(run.steps, run.pause + run.step_seconds):
            self._listener.on_finished(job)
        for prompt, tokens in self._planned:
            self._compute(prompt, tokens)
        if self._planned_flex:
            self.flex.advance(self._planned_flex)
            self._listener.on_flex_step()

    def _chunks(self, streams: Streams, cost: CostModel, lone_seconds: float) -> list[tuple[_Prompt, int]]:
        view, fit = self.view, self._group.times.fit
        pace = stretched_pace(view.gaps.pace, streams, fit.noise) if self.flex.lines else view.gaps.pace
        while True:
            prefills = list(map(self._as_prefill, self._prompts))
            chunks = self._planner.plan(prefills, streams, cost, pace, fit.noise, view.kv_total_tokens, lone_seconds)
            # The cache may have changed while a prompt waited, and with it the order.
            surprises = [self._start(prompt) for prompt, _ in chunks if not prompt.started]
            if not any(surprises):
                return chunks

    def _as_prefill(self, prompt: _Prompt) -> Prefill[_Prompt]:
        request, known, waited = prompt.job.request, prompt.known_tokens, self._clock.now - prompt.job.arrived_at
        target = self._first_token_target or default_first_token_target(self.view.cost, request.prompt_tokens)
        return Prefill(prompt, known, request.prompt_tokens - known, waited, target, priority=request.priority)

    def _start(self, prompt: _Prompt) -> bool:
        """Takes the prompt's cache hit. Returns whether it differs from the one expected."""
        expected = prompt.known_tokens
        prompt.started = True
        prompt.job.cached_tokens = prompt.known_tokens = self.cached_tokens(prompt.job)
        self.release(prompt.job, prompt.known_tokens)
        return prompt.known_tokens != expected

    def _compute(self, prompt: _Prompt, tokens: int) -> None:
        request, size = prompt.job.request, self.view.block_size
        self._cache.use(request.blocks[prompt.known_tokens // size : (prompt.known_tokens + tokens) // size])
        prompt.known_tokens += tokens
        self._listener.on_chunk(prompt.job, request.prompt_tokens - prompt.known_tokens)
        if prompt.known_tokens == request.prompt_tokens:
            self._prompts.remove(prompt)
            self.release(prompt.job, request.prompt_tokens)
            self._listener.on_prefilled(prompt.job)
