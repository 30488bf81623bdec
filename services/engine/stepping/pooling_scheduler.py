"""vLLM's scheduler for a pooling model, with steps that are timed and kept short."""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from baton.engine.platform.hooks import hook
from baton.engine.stepping.step_clock import StepClock
from baton.scheduling.cost import MAX_SLICE_SECONDS
from baton.scheduling.fit import CostFit, StepWork


class PoolingScheduler(Scheduler):
    """On a CPU vLLM would fill a step with many seconds of one batch, which a lone query would have to wait for."""

    max_num_scheduled_tokens: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fit = CostFit()
        self._most_tokens: int = self.max_num_scheduled_tokens
        self.step_clock = StepClock()

    @property
    def step_tokens(self) -> int:
        return min(self._most_tokens, self.fit.model.chunk_tokens(MAX_SLICE_SECONDS, 0))

    @hook
    def schedule(self, throttle_prefills: bool = False) -> Any:
        began, tokens = self.step_clock.now(), self.step_tokens
        if self.waiting and not self.scheduler_config.enable_chunked_prefill:
            tokens = max(tokens, self.waiting.peek_request().num_tokens)
        self.max_num_scheduled_tokens = tokens
        output = super().schedule(throttle_prefills)
        work = StepWork()
        for request_id, tokens in output.num_scheduled_tokens.items():
            work.add(tokens, self.requests[request_id].num_computed_tokens - tokens, decoding=False)
        self.step_clock.begin(began, work if work.prefill_tokens else None)
        return output

    @hook
    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        work, seconds = self.step_clock.end()
        if work:
            self.fit.add_step(work, seconds)
        return super().update_from_output(scheduler_output, model_runner_output)


class AsyncPoolingScheduler(PoolingScheduler, AsyncScheduler):
    """GPU engines use this one. It schedules a step while the one before it runs."""
