"""A simulated router and its workers."""

import random
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from baton.scheduling.placement import Demand, Plan, Policy, Snapshot, place
from baton.scheduling.prefix_index import Match, PrefixIndex
from baton.simulate.clock import Clock
from baton.simulate.profile import Profile
from baton.simulate.request import Job, Request
from baton.simulate.worker import Worker

Placer = Callable[[Demand, Match, Snapshot, Policy, random.Random], Plan | None]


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
        self.index = PrefixIndex()
        self.fleet = Snapshot(views)
        self.workers = [Worker(view, self.clock, self.index, self, profile.overlaps_transfers) for view in views]
        self.after_finish: Callable[[Job], object] = lambda _: None
        self._block_size = block_size
        self._policy = policy
        self._placer = placer
        self._rng = random.Random(seed)
        self._waiting: deque[Job] = deque()
        self._unprefilled: dict[Job, int] = {}

    def replay(self, requests: Iterable[Request]) -> list[Job]:
        """Serves the requests to their end."""
        jobs = [self.submit(request) for request in requests]
        self.clock.run()
        return jobs

    def submit(self, request: Request) -> Job:
        job = Job(request, Demand(request.prompt_tokens, request.output_tokens, request.choices))
        self.clock.call_at(request.arrival_seconds, partial(self._arrive, job))
        return job

    def on_chunk(self, job: Job, remaining_tokens: int) -> None:
        plan = _plan(job)
        left = min(self._unprefilled[job], remaining_tokens)
        (plan.context or plan.generation).prefill_tokens -= self._unprefilled[job] - left
        self._unprefilled[job] = left

    def on_prefilled(self, job: Job) -> None:
        plan = _plan(job)
        del self._unprefilled[job]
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
        self.after_finish(job)
        self._admit()

    def _arrive(self, job: Job) -> None:
        if any(job.demand.could_fit(view) for view in self.fleet.generation or self.fleet.context):
            self._waiting.append(job)
            if len(self._waiting) == 1:
                self._admit()

    def _admit(self) -> None:
        while self._waiting:
            job = self._waiting[0]
            blocks = job.request.blocks[: job.request.prompt_tokens // self._block_size]
            plan = job.plan = self._placer(job.demand, self.index.match(blocks), self.fleet, self._policy, self._rng)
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
            self.workers[prefiller.slot].prefill(job)


def _plan(job: Job) -> Plan:
    assert job.plan, "workers report only on jobs that were placed"
    return job.plan
