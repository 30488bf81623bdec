"""vLLM's scheduler, made to run the step that `StepPolicy` chooses."""

import math
import time
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from baton.engine.jobs.continuation import drop_seeded_drafts
from baton.engine.jobs.sharing import take_block_copies, waits_for_first_choice
from baton.engine.jobs.statuses import QueueStatus
from baton.engine.kv.cache_events import CacheEventCollector
from baton.engine.kv.cache_layout import CacheLayout, keeps_every_token
from baton.engine.kv.committed_blocks import CommittedBlocks
from baton.engine.kv.connector_config import nixl_and_tiers
from baton.engine.platform.hooks import hook
from baton.engine.stepping.adapter_slots import AdapterSlots
from baton.engine.stepping.flex_work import FlexWork
from baton.engine.stepping.peers import Peers
from baton.engine.stepping.plan_inputs import as_prefill, as_streams, first_token_target
from baton.engine.stepping.step_clock import StepClock
from baton.engine.stepping.step_costs import learn_costs, work_of
from baton.engine.stepping.step_policy import Step, StepPolicy
from baton.scheduling.deadlines import GapTargets
from baton.scheduling.fit import CostFit
from baton.scheduling.lone_steps import LoneSteps


class BatonScheduler(Scheduler):
    max_num_scheduled_tokens: int
    dynamic_sd_lookup: list[int] | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.layout = CacheLayout(self)
        self.committed_blocks = CommittedBlocks(self)
        self.kv_event_publisher = CacheEventCollector(self.layout.cached_groups)
        self.nixl, self.tiers = nixl_and_tiers(self.connector)
        self.can_pin = keeps_every_token(self.kv_cache_config) and self.cache_config.enable_prefix_caching
        self.fit = CostFit()
        self.step_clock = StepClock()
        self.lone_steps = LoneSteps()
        self.gaps: GapTargets | None = None  # steps are not cut until calibration sets it
        self.flex = FlexWork(self)
        self.policy = StepPolicy(self)
        self.peers = Peers(self)
        self._step = Step([])
        self._adapter_slots = AdapterSlots(self.lora_config.max_loras if self.lora_config else 0)
        if self.num_spec_tokens and not (self.use_v2_model_runner or self.dynamic_sd_lookup):
            # This table stops vLLM from padding steps with blank drafts, which would use up a seeded request's draws.
            self.dynamic_sd_lookup = [self.num_spec_tokens] * (self.max_num_running_reqs + 1)

    def hooks_not_needed(self) -> list[str]:
        return [] if self.need_mamba_block_aligned_split else [BatonScheduler._mamba_block_aligned_split.__qualname__]

    @hook
    def add_request(self, request: Request) -> None:
        super().add_request(request)
        if request.baton.is_flex:
            self.flex.requests[request] = None
        elif self.gaps:
            target = self.gaps.pace if request.num_output_tokens else first_token_target(request, self.fit.model)
            self.flex.planner.note_arrival(target, time.monotonic())

    @hook
    def schedule(self, throttle_prefills: bool = False) -> Any:
        """vLLM schedules as usual, but sees only the waiting requests that the policy offers."""
        now, began = time.monotonic(), self.step_clock.now()
        computed = {request: request.num_computed_tokens for request in self.running}
        self.flex.step_aside()
        ready = self._ready([request for request in self.waiting if not request.baton.is_flex], now)
        self._step = step = self.policy.choose(ready, now)
        flex = self._add_flex(step, ready, computed, now) if self.flex.requests else {}
        for request in step.deferred:  # vLLM is about to add one to `current_step`, so this skips one step
            request.next_decode_eligible_step = max(request.next_decode_eligible_step, self.current_step + 2)
        if self.num_spec_tokens:
            drop_seeded_drafts(self.running)

        waiting = list(self.waiting)
        self.waiting.clear()
        self.waiting.extend(step.offered)
        output = super().schedule(throttle_prefills)
        self._note_outcome(output, computed, now)
        offered = set(step.offered)
        self.waiting.extend(request for request in waiting if request not in offered)

        self.flex.note_step(output, flex)
        output.committed_blocks = self.committed_blocks.update()
        self.peers.begin(work := work_of(self, output))
        self.step_clock.begin(began, work, encodes_media=bool(output.scheduled_encoder_inputs), has_flex=bool(flex))
        return output

    @hook
    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        learn_costs(self, model_runner_output.kv_connector_output)
        return super().update_from_output(scheduler_output, model_runner_output)

    def _add_flex(
        self, step: Step, ready: list[Request], computed: dict[Request, int], now: float
    ) -> dict[Request, int]:
        """Makes room for the step, and adds flex work if it leaves no prompt unfinished. Returns that work."""
        flex, planned = self.flex, {}
        for request in flex.give_way(step.offered, now):
            request.baton.note_preemption(computed[request], now)
        chunks = step.prefill_tokens or {}
        left = {each: each.num_tokens - each.num_computed_tokens for each in self.running}
        prompts = [as_prefill(each, each.num_computed_tokens, self.fit.model, now) for each in left if left[each] > 1]
        all_end = all(chunks.get(each.item) == each.remaining_tokens for each in prompts)
        if self.gaps and all_end and not (ready or self.kv_holding_waiting):
            streams = as_streams([each for each in left if left[each] <= 1], self.fit.at_present, self.gaps, now)
            planned = flex.plan(
                filter(self._is_ready, flex.waiting()), streams, self.gaps.pace, now, self.peers.load, prompts
            )
            step.offered = [request for request in planned if request.status != RequestStatus.RUNNING]
            step.prefill_tokens = chunks | planned
        flex.rejoin(planned)
        return planned

    def _ready(self, waiting: list[Request], now: float) -> list[Request]:
        if self.lora_config:
            self._adapter_slots.begin_step((*waiting, *self.kv_holding_waiting), self.fit.model, now)
        return list(filter(self._is_ready, waiting))

    def _is_ready(self, request: Request) -> bool:
        return (
            # The runner and the connector must hear of a preemption in a step before the one that resumes it.
            request.request_id not in self.reset_preempted_req_ids
            and self._may_start(request)
            and not waits_for_first_choice(request, self.finished_recving_kv_req_ids)
        )

    def _may_start(self, request: Request) -> bool:
        """Also advances a grammar over the log's earlier tokens, as soon as it has compiled."""
        was_compiling = request.status == RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
        if not super()._handle_blocked_waiting_request(request):
            return False
        if was_compiling and not self.structured_output_manager.accept_tokens(request, list(request.output_token_ids)):
            self.grammar_compile_error_reqs.add(request.request_id)
            return False
        others = (each for each in self.running if not each.baton.is_flex)
        return request.baton.is_flex or self._adapter_slots.admits(request, others)  # flex work takes the slots left

    def _note_outcome(self, output: Any, computed: dict[Request, int], now: float) -> None:
        """vLLM's queue now holds the requests that it has preempted, and the offered ones that it has left."""
        left = set(self.waiting)
        for request in left:
            if request.baton.queue_status is QueueStatus.ADMITTED:
                request.baton.note_preemption(computed.get(request, 0), now)
            elif request.baton.queue_status is not QueueStatus.NO_ROOM:
                request.baton.move_in_queue(QueueStatus.NO_ROOM)
        for request in (each for each in self._step.offered if each not in left):
            known = request.num_computed_tokens - output.num_scheduled_tokens.get(request.request_id, 0)
            request.baton.note_admission(known, now)
            if copies := take_block_copies(request, self.kv_cache_manager, self.block_size):
                output.kv_cache_block_copies = [*(output.kv_cache_block_copies or ()), *copies]

    def _cut(self, request: Request, tokens: int) -> int:
        """Limits a chunk to the plan. One token and its drafts always pass, as vLLM schedules all of them or none."""
        if self._step.prefill_tokens is None:
            return tokens
        return min(tokens, max(self._step.prefill_tokens.get(request, 0), 1 + self.num_spec_tokens))

    # vLLM has no public hook for what follows.

    @hook
    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        """vLLM calls this before it admits each request, so it sees the adapter slots that this step has taken."""
        return self._may_start(request)

    @hook
    def _reserve_prefill_lookahead(self, request: Request, num_computed_tokens: int, num_new_tokens: int) -> int:
        """vLLM calls this last when it sizes a request's chunk, so the plan's limit is applied here."""
        return int(super()._reserve_prefill_lookahead(request, num_computed_tokens, self._cut(request, num_new_tokens)))

    @hook
    def _mamba_block_aligned_split(
        self,
        request: Request,
        num_new_tokens: int,
        num_new_local_computed_tokens: int = 0,
        num_external_computed_tokens: int = 0,
    ) -> int:
        """A recurrent state is saved where a chunk ends, so the cut must come before vLLM aligns that end.

        vLLM rounds a chunk down to nothing unless its limit for a step is below a block.
        """
        most_tokens = self.max_num_scheduled_tokens
        tokens = self.max_num_scheduled_tokens = self._cut(request, num_new_tokens)
        try:
            known = num_new_local_computed_tokens, num_external_computed_tokens
            return int(super()._mamba_block_aligned_split(request, tokens, *known))
        finally:
            self.max_num_scheduled_tokens = most_tokens

    @hook
    def _get_local_prefix_cache_hit(self, request: Request) -> Any:
        """A recurrent state arrives only with a fetch, so a hit on attention blocks must leave something to fetch."""
        hit = _, tokens, _, lacks_state = super()._get_local_prefix_cache_hit(request)
        if lacks_state and tokens >= (request.kv_transfer_params or {}).get("remote_num_tokens", math.inf):
            return *self.kv_cache_manager.get_computed_blocks(request), False
        return hit


class AsyncBatonScheduler(BatonScheduler, AsyncScheduler):
    """GPU engines use this one. It schedules a step while the one before it runs."""
