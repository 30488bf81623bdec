"""A simulated router and its workers."""

import random
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from baton.scheduling.holdings import Directory, Holdings, PendingBlocks
from baton.scheduling.placement import Plan, place
from baton.scheduling.prefix_index import Match
from baton.scheduling.views import Demand, Policy, Snapshot
from baton.simulate.cache import BlockCache
from baton.simulate.clock import Clock
from baton.simulate.flex import FlexBacklog
from baton.simulate.group import Group
from baton.simulate.profile import Profile
from baton.simulate.request import Job, Request
from baton.simulate.step_times import StepTimes
from baton.simulate.worker import Worker

Placer = Callable[[Demand, Holdings, Snapshot, Policy, random.Random], Plan | None]


class Cluster:
    """Keeps each worker's view as the router does. Its admission queue is first come, first served and unbounded."""

    def __init__(
        self,
        profile: Profile,
        context: int,
        generation: int,
        policy: Policy,
        *,
        block_size: int,
        seed: int = 0,
        placer: Placer = place,
    ) -> None:
        """`block_size` is the one by which the requests are hashed. It replaces the profile's."""
        views = profile.fleet(context, generation, block_size)
        self.clock = Clock()
        self.directory = directory = Directory()
        self.fleet = Snapshot(views)
        self._disk = BlockCache(profile.disk_tokens // block_size, directory.stored, 0) if profile.disk_tokens else None
        self.workers = []
        groups: dict[str | int, Group] = {}
        for view in views:
            cache = BlockCache(view.kv_total_tokens // block_size, directory.cached, view.slot)
            ram = BlockCache(profile.ram_tokens // block_size, directory.stored, view.slot)
            tier = self._disk or (ram if profile.ram_tokens else None)  # all that RAM holds is on the disk too
            overlaps, target = profile.overlaps_transfers, policy.first_token_target
            times = StepTimes(view.cost, view.noise, seed * len(views) + view.slot)
            group = groups.setdefault(view.lock_step_id or view.slot, Group(times, self.clock))
            self.workers.append(Worker(view, group, self.clock, cache, tier, self, overlaps, target))
        self.after_finish: Callable[[Job], object] = lambda _: None
        self.flex = FlexBacklog(self.fleet, seed)
        self._block_size = block_size
        self._policy = policy
        self._placer = placer
        self._rng = random.Random(seed)
        self._waiting: deque[Job] = deque()
        self._unprefilled: dict[Job, int] = {}
        self._pending: dict[Job, PendingBlocks] = {}
        self._next_turns: dict[Job, Job] = {}

    def replay(self, requests: Iterable[Request]) -> list[Job]:
        """Serves the requests to their end."""
        jobs = list(map(_job, requests))
        last_turns: dict[int | None, Job] = {}
        for job in jobs:
            if (conversation := job.request.conversation) is not None and conversation in last_turns:
                self._next_turns[last_turns[conversation]] = job
            else:
                self.clock.call_at(job.request.arrival_seconds, partial(self._arrive, job))
            last_turns[conversation] = job
        self.clock.run()
        return jobs

    def submit(self, request: Request) -> Job:
        job = _job(request)
        self.clock.call_at(request.arrival_seconds, partial(self._arrive, job))
        return job

    def quote(self, job: Job) -> int:
        """How many tokens of the reply its client has now. As in an engine, a prompt that quotes them finds them."""
        if job.first_token_at is None:
            return 0
        if job.finished_at is not None:
            return job.request.output_tokens
        return self.workers[_plan(job).generation.slot].cache_reply(job)

    def submit_flex(self, demands: Iterable[Demand]) -> None:
        self.flex.waiting.extend(demands)
        self._admit_flex()

    def on_flex_step(self) -> None:
        self._admit_flex()

    def on_chunk(self, job: Job, remaining_tokens: int) -> None:
        plan = _plan(job)
        left = min(self._unprefilled[job], remaining_tokens)
        (plan.context or plan.generation).prefill_tokens -= self._unprefilled[job] - left
        self._unprefilled[job] = left

    def on_prefilled(self, job: Job) -> None:
        plan = _plan(job)
        del self._unprefilled[job]
        if pending := self._pending.pop(job, None):
            self.directory.end_pending(pending)
            self.directory.settle(pending.slot)
        job.first_token_at = self.clock.now
        if job.request.output_tokens == 1:
            self.on_transferred(job)
            self.on_finished(job)
            return
        worker = self.workers[plan.generation.slot]
        if plan.context:
            worker.receive(job)
        else:
            worker.decode(job)

    def on_transferred(self, job: Job) -> None:
        if context := _plan(job).context:
            context.kv_tokens -= job.demand.room(context.cache, decodes=False)
            self.workers[context.slot].release(job, job.request.prompt_tokens)
            self._admit()

    def on_finished(self, job: Job) -> None:
        plan, request = _plan(job), job.request
        job.finished_at = self.clock.now
        plan.generation.streams -= request.choices
        plan.generation.kv_tokens -= job.demand.room(plan.generation.cache)
        if request.output_tokens > 1 or not plan.context:
            self.workers[plan.generation.slot].release(job, request.prompt_tokens + request.output_tokens - 1)
        self._send_next_turn(job)
        self.after_finish(job)
        self._admit()

    def _send_next_turn(self, job: Job) -> None:
        if turn := self._next_turns.pop(job, None):
            think_seconds = turn.request.arrival_seconds - job.request.arrival_seconds
            self.clock.call_at(self.clock.now + think_seconds, partial(self._arrive, turn))

    def _arrive(self, job: Job) -> None:
        job.arrived_at = self.clock.now
        if any(job.demand.could_fit(view) for view in self.fleet.generation or self.fleet.context):
            self._waiting.append(job)
            if len(self._waiting) == 1:
                self._admit()
        else:
            self._send_next_turn(job)

    def _admit(self) -> None:
        while self._waiting:
            job = self._waiting[0]
            blocks = job.request.blocks[: job.request.prompt_tokens // self._block_size]
            holdings = self.directory.look_up(blocks)
            if self._disk:  # the index lists the shared disk under one slot, but every worker can read it
                holdings = replace(
                    holdings, stored=Match([(holdings.stored.most_blocks, (1 << len(self.workers)) - 1)])
                )
            demand = replace(job.demand, waited_seconds=self.clock.now - job.arrived_at)
            plan = job.plan = self._placer(demand, holdings, self.fleet, self._policy, self._rng)
            if plan is None:
                return
            self._waiting.popleft()
            plan.generation.streams += job.request.choices
            plan.generation.kv_tokens += job.demand.room(plan.generation.cache)
            if plan.context:
                plan.context.kv_tokens += job.demand.room(plan.context.cache, decodes=False)
            prefiller = plan.context or plan.generation
            prefiller.prefill_tokens += plan.prefill_tokens
            self._unprefilled[job] = plan.prefill_tokens
            if pending := self.directory.add_pending(prefiller, blocks, plan.prefix.tokens):
                self._pending[job] = pending
            if plan.prefix.source and plan.prefix.pending:
                plan.prefix.pending.on_end.append(partial(self._start, job))
            else:
                self._start(job)
        self._admit_flex()

    def _admit_flex(self) -> None:
        if not self._waiting:
            self.flex.admit(lambda line: self.workers[line.plan.generation.slot].start_flex(line))

    def _start(self, job: Job) -> None:
        plan = _plan(job)
        worker = self.workers[(plan.context or plan.generation).slot]
        if source := plan.prefix.source:
            pinned = self.workers[source.slot].cached_tokens(job)
            self.workers[source.slot].release(job, pinned)
            self.clock.call_at(self.clock.now + source.step_seconds(), partial(worker.prefill, job, pinned))
        else:
            worker.prefill(job)


def _job(request: Request) -> Job:
    return Job(request, Demand(request.prompt_tokens, request.output_tokens, request.choices))


def _plan(job: Job) -> Plan:
    assert job.plan, "workers report only on jobs that were placed"
    return job.plan
