"""vLLM's scheduler, with each step cut and ordered by the deadlines of its requests."""

import math
import time
from typing import Any

from vllm.sampling_params import SamplingType
from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from baton.engine.jobs.choices import shareable_tokens
from baton.engine.kv.cache_events import CacheEventCollector
from baton.engine.kv.cache_layout import CacheLayout, keeps_every_token
from baton.engine.kv.connector_config import nixl_and_tiers
from baton.engine.platform.hooks import hook
from baton.engine.stepping.adapter_slots import AdapterSlots
from baton.engine.stepping.deadlines import as_prefill, as_streams
from baton.engine.stepping.step_clock import StepClock
from baton.scheduling.fit import CostFit, StepWork
from baton.scheduling.step_plan import Prefill, StepPlanner

# A read from the disk begins and ends between steps, so even the shortest may take this long.
_RESTORE_SLACK_SECONDS = 0.5
_LOOK_UPS_IN_A_STEP = 8  # each takes about a millisecond


class BatonScheduler(Scheduler):
    """Chooses what vLLM's own `schedule` may see in each step, and how many tokens each request may have."""

    running: list[Request]
    max_num_scheduled_tokens: int
    dynamic_sd_lookup: list[int] | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.layout = CacheLayout(self)
        self.kv_event_publisher = CacheEventCollector(self.layout.cached_groups)
        self.nixl, self.tiers = nixl_and_tiers(self.connector)
        self.can_pin = keeps_every_token(self.kv_cache_config) and self.cache_config.enable_prefix_caching
        self.fit = CostFit()
        self.gap_target: float | None = None  # steps are not cut until calibration sets it
        self._touched_blocks = 1  # the null block
        self._most_tokens: int = self.max_num_scheduled_tokens
        self._blocks_of_a_step = math.ceil(self.layout.shape.room(self._most_tokens) / self.layout.tokens_per_block)
        config = self.scheduler_config
        self.can_chunk = config.enable_chunked_prefill and not config.disable_chunked_mm_input
        self._passed_over: set[Request] = set()
        self._allotted: dict[Request, int] | None = None  # None while steps are not cut
        self._planner = StepPlanner()
        self._adapter_slots = AdapterSlots(self.lora_config.max_loras if self.lora_config else 0)
        self.step_clock = StepClock()
        if self.num_spec_tokens and not (self.use_v2_model_runner or self.dynamic_sd_lookup):
            # With a table of draft counts vLLM pads no step with blank drafts, on which V1 would spend a seed's draws.
            self.dynamic_sd_lookup = [self.num_spec_tokens] * (self.max_num_running_reqs + 1)

    @property
    def committed_blocks(self) -> int:
        """What a dynamic cache commits: the blocks that have been used, and as many as two steps could fill."""
        return int(min(self._touched_blocks + 2 * self._blocks_of_a_step, self.kv_cache_config.num_blocks))

    def hooks_not_needed(self) -> list[str]:
        return [] if self.need_mamba_block_aligned_split else [BatonScheduler._mamba_block_aligned_split.__qualname__]

    @hook
    def schedule(self, throttle_prefills: bool = False) -> Any:
        now, began = time.monotonic(), self.step_clock.now()
        waiting = list(self.waiting)
        chosen = self._choose(waiting, now)
        self._drop_seeded_drafts()
        self.waiting.clear()
        self.waiting.extend(chosen)
        computed = {request.request_id: request.num_computed_tokens for request in self.running}
        output = super().schedule(throttle_prefills)
        for request_id in computed.keys() & output.preempted_req_ids:
            self.requests[request_id].baton.note_preemption(computed[request_id], now)
        self._passed_over = set(self.waiting).intersection(chosen)
        offered = set(chosen)
        self.waiting.extend(request for request in waiting if request not in offered)
        for request in offered - self._passed_over:
            self._note_start(request, output, now)
            self._copy_from_leader(request, output)
        # Blocks that were never used are handed out in order, so the used ones are a prefix of the pool.
        blocks = self.kv_cache_manager.block_pool.blocks
        while self._touched_blocks < len(blocks) and blocks[self._touched_blocks].ref_cnt:
            self._touched_blocks += 1
        output.committed_blocks = self.committed_blocks
        self.step_clock.begin(began, self._work_of(output))
        return output

    @hook
    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        work, seconds = self.step_clock.end()
        if work:
            self.fit.add_step(work, seconds)
        reads = getattr(model_runner_output.kv_connector_output, "kv_connector_worker_meta", None)
        if reads and self.tiers:
            reads = reads.metadata[0]
        if self.tiers and (restores := self.tiers.take_restores()):
            self.fit.add_restore(*restores)
        for request_id, bounds in reads.bounds.items() if reads else ():
            self.fit.add_transfer(self.requests[request_id].baton.transferred_tokens, *bounds)
        return super().update_from_output(scheduler_output, model_runner_output)

    @hook
    def add_request(self, request: Request) -> None:
        request.baton.cached_tokens = self.kv_cache_manager.get_computed_blocks(request)[1]
        super().add_request(request)

    def cache_what_was_read(self, request: Request) -> None:
        """vLLM would wait with that until it runs the request."""
        self._unblock(request)

    def _choose(self, waiting: list[Request], now: float) -> list[Request]:
        """The waiting requests to offer. Allots tokens to prefills, and makes the others sit the step out."""
        self._allotted = None
        if self.lora_config:
            self._adapter_slots.begin_step((*waiting, *self.kv_holding_waiting), self.fit.model, now)
        ready = [request for request in waiting if self._is_ready(request)]
        transfers = [request for request in ready if (request.kv_transfer_params or {}).get("do_remote_prefill")]
        if self.tiers:
            ready = self._look_up_tiers(ready, transfers, now)
        if self.gap_target is None or not self.can_chunk:
            return ready
        self._allotted = {}
        if self._can_hurry(transfers):
            self._sit_out(self.running)
            return transfers

        # Those that vLLM had no room for stay first in line, but must not keep the step's time from running ones.
        first = [request for request in ready if request in self._passed_over or request in transfers]
        arrived = [self.requests[request_id] for request_id in self.finished_recving_kv_req_ids]
        others = set(ready).difference(first)
        streams: list[Request] = []
        prefills: list[Prefill[Request]] = []
        for request in (*self.running, *arrived, *others):
            state = request.baton
            known = request.num_computed_tokens or max(state.cached_tokens, shareable_tokens(request))
            if request.num_output_tokens + request.num_output_placeholders >= request.max_tokens:
                continue  # its last token is in the step under way
            if request.num_tokens - known <= 1:
                streams.append(request)
            else:
                prefills.append(as_prefill(request, known, self.fit.model, now))
        cost = self.fit.at_present
        batch = as_streams(streams, cost, now, has_newcomer=any(each in streams for each in arrived))
        room = self._most_tokens - len(streams) * (1 + self.num_spec_tokens)
        self._allotted = dict(self._planner.plan(prefills, batch, cost, self.gap_target, self.fit.noise, room))
        self._sit_out([prefill.item for prefill in prefills if prefill.item not in self._allotted])
        return first + [request for request in (*streams, *self._allotted) if request in others]

    def _look_up_tiers(self, ready: list[Request], transfers: list[Request], now: float) -> list[Request]:
        """Those that need not wait for a tier. Adds the ones that a tier can restore to `transfers`.

        A miss is not sought again until vLLM has been offered the request, when vLLM itself looks once more.
        """
        is_sought = (each for each in ready if not each.baton.missed_tiers or each in self._passed_over)
        sought = [each for each in is_sought if each not in transfers]
        held_back = set(sought[_LOOK_UPS_IN_A_STEP:])
        for request in sought[:_LOOK_UPS_IN_A_STEP]:
            tokens = self._restorable_tokens(request, now)
            request.baton.missed_tiers = tokens == 0
            if tokens is None:
                held_back.add(request)
            elif tokens:
                transfers.append(request)
        return [each for each in ready if each not in held_back]

    def _restorable_tokens(self, request: Request, now: float) -> int | None:
        """None while it waits for the disk, which it does for about as long as computing would take."""
        state = request.baton
        if state.leader:
            return 0
        cached = self.kv_cache_manager.get_computed_blocks(request)[1]
        tokens: int | None = self.tiers.look_up(request, cached - cached % self.block_size)
        if tokens:
            state.restore_deadline = None  # from here on it waits for room, not for the disk
        elif tokens is None and state.restore_deadline is None:
            work = self.fit.at_present.prefill_seconds(request.num_tokens - cached, cached)
            state.restore_deadline = now + work + _RESTORE_SLACK_SECONDS
        return tokens

    def _cut(self, request: Request, tokens: int) -> int:
        """Never below a stream's step with its drafts, which vLLM schedules whole or not at all."""
        if self._allotted is None:
            return tokens
        return min(tokens, max(self._allotted.get(request, 0), 1 + self.num_spec_tokens))

    @hook
    def _reserve_prefill_lookahead(self, request: Request, num_computed_tokens: int, num_new_tokens: int) -> int:
        """vLLM's last word on a request's tokens."""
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
        tokens = self.max_num_scheduled_tokens = self._cut(request, num_new_tokens)
        try:
            known = num_new_local_computed_tokens, num_external_computed_tokens
            return int(super()._mamba_block_aligned_split(request, tokens, *known))
        finally:
            self.max_num_scheduled_tokens = self._most_tokens

    @hook
    def _get_local_prefix_cache_hit(self, request: Request) -> Any:
        """A recurrent state comes only with a read, so cached attention blocks must leave something to read."""
        hit = _, tokens, _, lacks_state = super()._get_local_prefix_cache_hit(request)
        if lacks_state and tokens >= (request.kv_transfer_params or {}).get("remote_num_tokens", math.inf):
            return *self.kv_cache_manager.get_computed_blocks(request), False
        return hit

    def _drop_seeded_drafts(self) -> None:
        """Checking drafts takes random draws, and the drafts depend on where a log was continued."""
        for request in self.running if self.num_spec_tokens else ():
            if request.sampling_params.sampling_type == SamplingType.RANDOM_SEED:
                request.spec_token_ids = []

    def _note_start(self, request: Request, output: Any, now: float) -> None:
        state = request.baton
        known = request.num_computed_tokens - output.num_scheduled_tokens.get(request.request_id, 0)
        if state.started_at is None:
            state.started_at = now
            state.cached_tokens = max(
                0, known - state.transferred_tokens - state.restored_tokens - len(state.copy_tokens)
            )
        state.recomputed_tokens += max(0, state.lost_tokens - known)
        state.lost_tokens = 0

    def _is_ready(self, request: Request) -> bool:
        # The runner and the connector must hear of a preemption in a step before the one that resumes it.
        if request.request_id in self.reset_preempted_req_ids or not self._may_start(request):
            return False
        leader = request.baton.leader
        if leader is not None and leader.request_id not in self.requests:
            request.baton.leader = leader = None
        if leader is None or leader.is_finished():
            return True
        is_reading = leader.status == RequestStatus.WAITING_FOR_REMOTE_KVS
        if is_reading and leader.request_id not in self.finished_recving_kv_req_ids:
            return False
        return bool(leader.num_computed_tokens and leader.num_computed_tokens >= leader.num_prompt_tokens - 1)

    def _can_hurry(self, transfers: list[Request]) -> bool:
        """vLLM starts a read after the step's forward pass. A step without one saves the hand-off that wait."""
        fresh = [request for request in transfers if not request.baton.hurried]
        if not fresh or self.finished_recving_kv_req_ids or self.scheduler_config.async_scheduling:
            return False
        for request in fresh:
            request.baton.hurried = True
        return True

    def _sit_out(self, requests: list[Request]) -> None:
        for request in requests:
            if request.status == RequestStatus.RUNNING:
                request.next_decode_eligible_step = max(request.next_decode_eligible_step, self.current_step + 2)

    def _copy_from_leader(self, request: Request, output: Any) -> None:
        """The prefix cache shares whole blocks. This gives a choice the prompt's last, partial one."""
        tokens, request.baton.copy_tokens = request.baton.copy_tokens, range(0)
        if not tokens:
            return
        (source,) = self.kv_cache_manager.get_block_ids(request.baton.leader.request_id)
        (target,) = self.kv_cache_manager.get_block_ids(request.request_id)
        blocks = range(tokens[0] // self.block_size, tokens[-1] // self.block_size + 1)
        copies = [KVCacheBlockCopy(source[block], target[block]) for block in blocks]
        output.kv_cache_block_copies = [*(output.kv_cache_block_copies or ()), *copies]

    def _work_of(self, output: Any) -> StepWork | None:
        """None for a step that says nothing about the cost of tokens."""
        if not output.total_num_scheduled_tokens or output.scheduled_encoder_inputs:
            return None
        work = StepWork()
        for request_id, tokens in output.num_scheduled_tokens.items():
            known = self.requests[request_id].num_computed_tokens - tokens
            work.add(tokens, known, decoding=tokens <= 1 + self.num_spec_tokens)
        return work

    @hook
    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        return self._may_start(request)

    def _may_start(self, request: Request) -> bool:
        return self._unblock(request) and self._adapter_slots.admits(request, self.running)

    def _unblock(self, request: Request) -> bool:
        """Advances a grammar over the earlier tokens, as soon as it has compiled."""
        compiling = request.status == RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
        ready: bool = super()._handle_blocked_waiting_request(request)
        if compiling and ready:
            ready = self.structured_output_manager.accept_tokens(request, list(request.output_token_ids))
            if not ready:
                self.grammar_compile_error_reqs.add(request.request_id)
        return ready

    @hook
    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int], is_stale: bool = False
    ) -> tuple[list[int], bool]:
        """Judges a prefill's token by the real budget, and only then stops the request."""
        request.max_tokens = request.baton.max_tokens
        new_token_ids, stopped = super()._update_request_with_output(request, new_token_ids, is_stale)
        if request.baton.hold and not stopped:
            request.status = RequestStatus.FINISHED_LENGTH_CAPPED
            request.baton.handed_off = stopped = True
        return new_token_ids, stopped


class AsyncBatonScheduler(BatonScheduler, AsyncScheduler):
    """For GPUs, where vLLM schedules a step while the one before it runs."""
