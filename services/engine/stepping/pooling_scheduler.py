"""vLLM's scheduler for a pooling model, with steps that are timed and kept short."""

import time
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from baton.engine.platform.hooks import hook
from baton.engine.stepping.flex_work import FlexWork
from baton.engine.stepping.step_clock import StepClock
from baton.scheduling.cost import MAX_SLICE_SECONDS
from baton.scheduling.fit import CostFit, StepWork
from baton.scheduling.step_plan import Streams


class PoolingScheduler(Scheduler):
    """On a CPU vLLM would fill a step with many seconds of one batch, which a lone query would have to wait for."""

    max_num_scheduled_tokens: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fit = CostFit()
        self._most_tokens: int = self.max_num_scheduled_tokens
        self.step_clock = StepClock()
        self.flex = FlexWork(self)

    @property
    def step_tokens(self) -> int:
        return min(self._most_tokens, self.fit.model.chunk_tokens(MAX_SLICE_SECONDS, 0))

    @hook
    def schedule(self, throttle_prefills: bool = False) -> Any:
        began, tokens = self.step_clock.now(), self.step_tokens
        self.flex.step_aside()
        offered = [request for request in self.waiting if request not in self.flex.requests]
        if offered and not self.scheduler_config.enable_chunked_prefill:
            tokens = max(tokens, offered[0].num_tokens)
        flex = self._plan_flex(offered) if self.flex.requests else {}
        offered += [request for request in flex if request.status != RequestStatus.RUNNING]
        unoffered = [request for request in self.flex.waiting() if request not in flex]
        self.max_num_scheduled_tokens = sum(flex.values()) or tokens
        self.waiting.clear()
        self.waiting.extend(offered)
        output = super().schedule(throttle_prefills)
        self.waiting.extend(unoffered)
        self.flex.note_step(output, flex)
        work = StepWork()
        for request_id, tokens in output.num_scheduled_tokens.items():
            work.add(tokens, self.requests[request_id].num_computed_tokens - tokens, decoding=False)
        self.step_clock.begin(began, work if work.prefill_tokens else None, has_flex=bool(flex))
        return output

    @hook
    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        work, seconds = self.step_clock.end()
        if work:
            self.fit.add_step(work, seconds)
        return super().update_from_output(scheduler_output, model_runner_output)

    def _plan_flex(self, offered: list[Request]) -> dict[Request, int]:
        """Flex work gets only the steps that nothing else wants."""
        flex, now = self.flex, time.monotonic()
        flex.give_way(offered[:1], now)
        planned = {} if offered or self.running else flex.plan(flex.waiting(), Streams(0, 0), MAX_SLICE_SECONDS, now)
        flex.rejoin(planned)
        return planned


class AsyncPoolingScheduler(PoolingScheduler, AsyncScheduler):
    """GPU engines use this one. It schedules a step while the one before it runs."""
