"""What the next step carries. `scheduling/step_plan.py` shares out its prefill tokens, by the requests' deadlines."""

from dataclasses import dataclass, field
from typing import Any

from vllm.v1.request import Request, RequestStatus

from baton.engine.jobs.sharing import shareable_tokens
from baton.engine.jobs.statuses import QueueStatus
from baton.engine.kv.fetches import has_unread_handle
from baton.engine.stepping.plan_inputs import as_prefill, as_streams
from baton.engine.stepping.tier_look_ups import look_up_tiers
from baton.scheduling.flex_plan import stretched_pace
from baton.scheduling.lock_step import RankLoad
from baton.scheduling.step_plan import Prefill, StepPlanner, Streams


@dataclass(slots=True)
class Step:
    offered: list[Request]  # the waiting requests that vLLM may admit, in order
    deferred: list[Request] = field(default_factory=list)  # the running requests that get no tokens
    prefill_tokens: dict[Request, int] | None = None  # the most that each prefill gets. None leaves that to vLLM


class StepPolicy:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._planner = StepPlanner()
        config = scheduler.scheduler_config
        self._can_chunk = config.enable_chunked_prefill and not config.disable_chunked_mm_input

    def choose(self, ready: list[Request], now: float) -> Step:
        """`ready` are the waiting requests that nothing but room and time keeps from starting."""
        scheduler = self._scheduler
        loads = [request for request in ready if has_unread_handle(request)]  # their KV is read, not computed
        if scheduler.lora_config:
            scheduler.fit.runs_adapters = any(request.lora_request for request in (*scheduler.running, *ready))
        if scheduler.tiers:
            ready, restorable = look_up_tiers(scheduler, ready, now)
            loads += restorable
        if scheduler.gaps is None or not self._can_chunk:
            return Step(ready)
        if self._should_only_start(loads):
            return Step(loads, deferred=list(scheduler.running), prefill_tokens={})
        return self._plan(ready, set(loads), now)

    def load(self, now: float) -> RankLoad:
        """What the other ranks of a group must know to plan their next step."""
        scheduler = self._scheduler
        loaded = [scheduler.requests[request_id] for request_id in scheduler.finished_recving_kv_req_ids]
        waiting = (each for each in scheduler.waiting if not has_unread_handle(each))
        others = [each for each in (*scheduler.running, *loaded, *waiting) if not each.baton.is_flex]
        streams, prefills = self._streams_and_prefills(others, now)
        # A stream that still waits may lack room or a grammar for long, and must not cut the group's prefill meanwhile.
        streams = [each for each in streams if each.status == RequestStatus.RUNNING or each in loaded]
        batch = as_streams(streams, scheduler.fit.at_present, scheduler.gaps, now)
        load, flex = RankLoad.of(batch, sum(each.remaining_tokens for each in prefills)), scheduler.flex
        return load._replace(has_flex=bool(flex.requests), longest_flex_step=flex.longest_step(batch.count, now))

    def _should_only_start(self, loads: list[Request]) -> bool:
        """vLLM starts a read only after the step's forward pass. So an empty step lets a new read start at once."""
        scheduler = self._scheduler
        if scheduler.finished_recving_kv_req_ids or scheduler.scheduler_config.async_scheduling:
            return False
        if scheduler.peers.load and scheduler.running:
            return False  # in a group, even an empty step takes as long as the other ranks' steps
        return any(request.baton.queue_status is not QueueStatus.NO_ROOM for request in loads)

    def _plan(self, ready: list[Request], loads: set[Request], now: float) -> Step:
        scheduler, fit = self._scheduler, self._scheduler.fit
        # Requests that vLLM had no room for stay first in line. They get no tokens planned, as they may not fit again.
        first = dict.fromkeys(each for each in ready if each.baton.queue_status is QueueStatus.NO_ROOM or each in loads)
        others = dict.fromkeys(each for each in ready if each not in first)
        loaded = [scheduler.requests[request_id] for request_id in scheduler.finished_recving_kv_req_ids]
        streams, prefills = self._streams_and_prefills([*scheduler.running, *loaded, *others], now)

        cost, batch = scheduler.peers.plan_inputs(as_streams(streams, fit.at_present, scheduler.gaps, now))
        room = scheduler.max_num_scheduled_tokens - len(streams) * (1 + scheduler.num_spec_tokens)
        lone_seconds = self._lone_seconds(prefills, batch, now) if prefills else 0.0
        pace = stretched_pace(scheduler.gaps.pace, batch, fit.noise) if scheduler.flex.requests else scheduler.gaps.pace
        tokens = dict(self._planner.plan(prefills, batch, cost, pace, fit.noise, room, lone_seconds))
        unplanned = (prefill.item for prefill in prefills if prefill.item not in tokens)
        return Step(
            offered=[*first, *(request for request in (*streams, *tokens) if request in others)],
            deferred=[request for request in unplanned if request.status == RequestStatus.RUNNING],
            prefill_tokens=tokens,
        )

    def _lone_seconds(self, prefills: list[Prefill[Request]], streams: Streams, now: float) -> float:
        """A prompt's first step is a usual one. It shows the real speed, with borrowed cores or an adapter."""
        clock, cost = self._scheduler.step_clock, self._scheduler.fit.at_present
        group, lending = self._scheduler.peers.load, clock.lending
        is_neighbour_busy = (group and group.prefilling_ranks > 1) or (lending and lending.has_busy_neighbour)
        is_alone = len(prefills) == 1 and not streams.count and not is_neighbour_busy
        seconds = self._scheduler.lone_steps.seconds(cost, now, is_alone=is_alone)
        if prefills[0].item.status != RequestStatus.RUNNING or not clock.last_prefill:
            return 0.0
        work, real_seconds = clock.last_prefill
        return float(seconds * work.seconds(cost) / real_seconds)

    def _streams_and_prefills(
        self, requests: list[Request], now: float
    ) -> tuple[list[Request], list[Prefill[Request]]]:
        streams, prefills = [], []
        for request in requests:
            if request.num_output_tokens + request.num_output_placeholders >= request.max_tokens:
                continue  # its last token is in the step under way
            known = request.num_computed_tokens or max(request.baton.cached_tokens, shareable_tokens(request))
            if request.num_tokens - known <= 1:
                streams.append(request)
            else:
                cost = self._scheduler.fit.model_for(adapters=request.lora_request is not None)
                prefills.append(as_prefill(request, known, cost, now))
        return streams, prefills
