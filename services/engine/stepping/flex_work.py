"""An engine's flex requests. The others are scheduled as if these were not there, and these then get what is left."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from vllm.v1.request import Request, RequestStatus

from baton.engine.stepping.flex_room import FlexRoom
from baton.scheduling.flex_plan import FlexItem, FlexPlanner, fill, flex_budget
from baton.scheduling.lock_step import GroupLoad
from baton.scheduling.step_plan import Prefill, Streams


class FlexWork:
    """For each step, call `step_aside`, `give_way`, `plan`, `rejoin` and `note_step`, in this order."""

    def __init__(self, scheduler: Any) -> None:
        self.requests: dict[Request, None] = {}  # the oldest first
        self.room = FlexRoom(scheduler)
        self.planner = FlexPlanner(scheduler.vllm_config.max_concurrent_batches)
        self._scheduler = scheduler
        config = scheduler.scheduler_config
        self._can_chunk = config.enable_chunked_prefill and not config.disable_chunked_mm_input
        self._running: list[Request] = []
        self._needed_blocks = 0  # by the others
        self._is_in_the_way = False

    def counts(self) -> tuple[int, int]:
        """How many run, and how many wait. One that is paused but keeps its blocks counts as running."""
        running = sum(request.status == RequestStatus.RUNNING for request in self.requests)
        return running, sum(not request.is_finished() for request in self.requests) - running

    def waiting(self) -> Iterator[Request]:
        return (request for request in self.requests if request.status != RequestStatus.RUNNING)

    def step_aside(self) -> None:
        """Takes the flex requests out of the scheduler's running ones."""
        self.room.begin_step()
        if self.requests:
            self.requests = {request: None for request in self.requests if not request.is_finished()}
            self._running = [request for request in self.requests if request.status == RequestStatus.RUNNING]
            self._scheduler.running = [each for each in self._scheduler.running if each not in self.requests]

    def give_way(self, offered: Sequence[Request], now: float) -> list[Request]:
        """Preempts the newest until the others have room. Their whole blocks stay cached until those are needed."""
        scheduler, running, preempted = self._scheduler, self._running, []
        self._needed_blocks = self.room.needed_by_others(scheduler.running, offered)
        slots = self._free_slots() + len(running) - len(offered) - len(scheduler.kv_holding_waiting)
        self._is_in_the_way = False
        while running and (len(running) > slots or self.room.is_in_the_way(self._needed_blocks, len(running), now)):
            self._is_in_the_way = True
            if running[-1].num_in_flight_tokens:
                break  # a step under way still writes its blocks
            preempted.append(running.pop())
            scheduler._preempt_request(preempted[-1], now)
        return preempted

    def longest_step(self, streams: int, now: float) -> float:
        """`streams` are the other requests that decode here."""
        pool = self._scheduler.kv_cache_manager.block_pool
        blocks = pool.num_gpu_blocks - 1 - pool.get_num_free_blocks() - self.room.held_blocks if streams else 0
        fullness = max(streams / self._scheduler.max_num_active_reqs, blocks / pool.num_gpu_blocks)
        return self.planner.longest_step(fullness, now)

    def plan(
        self,
        ready: Iterable[Request],
        streams: Streams,
        pace: float,
        now: float,
        group: GroupLoad | None = None,
        ending: Sequence[Prefill[Request]] = (),
    ) -> dict[Request, int]:
        """The tokens of flex work beside `streams` and the `ending` prompts. `ready` are waiting flex requests."""
        scheduler, fit = self._scheduler, self._scheduler.fit
        longest = group.longest_flex_step if group else self.longest_step(streams.count, now)
        cost, due = group.flex_inputs(fit.at_present, streams) if group else (fit.at_present, streams)
        seconds = flex_budget(longest, due, ending, cost, pace, fit.noise)
        if self._is_in_the_way or not seconds:
            return {}
        tokens = scheduler.scheduler_config.max_num_batched_tokens - streams.count * (1 + scheduler.num_spec_tokens)
        tokens -= sum(each.remaining_tokens for each in ending)
        is_alone = not (due.count or ending)
        return fill(self._items(ready, now, has_step_alone=is_alone), seconds, tokens, cost, is_alone=is_alone)

    def rejoin(self, planned: dict[Request, int]) -> None:
        """They go last, since vLLM serves the running requests in their order and preempts from the end."""
        scheduler = self._scheduler
        for request in (each for each in self._running if each not in planned):
            request.next_decode_eligible_step = max(request.next_decode_eligible_step, scheduler.current_step + 2)
            request.spec_token_ids = []  # a GPU's runner keeps drafts only until the next step
        scheduler.running += self._running
        self._running = []

    def note_step(self, output: Any, planned: dict[Request, int]) -> None:
        if planned or self.room.held_blocks:
            self.room.note_step(output, {request.request_id for request in planned})

    def _free_slots(self) -> int:
        return int(self._scheduler.max_num_active_reqs) - len(self._scheduler.running) - len(self._running)

    def _items(self, ready: Iterable[Request], now: float, *, has_step_alone: bool) -> Iterator[FlexItem[Request]]:
        adapters = {each.lora_request.lora_int_id for each in self._scheduler.running if each.lora_request}
        for request in self._running:
            remaining = request.num_tokens - request.num_computed_tokens
            has_ended = request.num_output_tokens + request.num_output_placeholders >= request.max_tokens
            if not (has_ended or (request.pooling_params and not remaining)) and self._take_slot(request, adapters):
                yield FlexItem(request, request.num_computed_tokens, max(1, remaining), self._can_chunk)
        blocks, blocks_if_alone = self.room.blocks_left(self._needed_blocks, self._running, now)
        slots, is_alone = self._free_slots(), not self._running
        for request in ready:
            # The time of encoding an image cannot be predicted, so it could make another request late.
            if (request.has_encoder_inputs and not has_step_alone) or not self._take_slot(request, adapters):
                continue
            known, prompt_blocks = self.room.look_up(request)
            blocks, slots = blocks - prompt_blocks - self.room.growth(request), slots - 1
            if slots < 0 or (blocks < 0 and not (is_alone and prompt_blocks <= blocks_if_alone)):
                return
            is_alone = False
            yield FlexItem(request, known, request.num_tokens - known, self._can_chunk)

    def _take_slot(self, request: Request, adapters: set[int]) -> bool:
        """Adds its adapter to those of the step, unless that would be more than `--max-loras`."""
        if (adapter := request.lora_request) and adapter.lora_int_id not in adapters:
            if len(adapters) >= self._scheduler.lora_config.max_loras:
                return False
            adapters.add(adapter.lora_int_id)
        return True
