"""The loop of an engine that embeds, scores or classifies. A job has one output, and leaves no KV to hand on."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from vllm.v1.engine import EngineCoreOutput

from baton.common.engine_channel import Channel
from baton.common.errors import one_line
from baton.engine.base_loop import HEARTBEAT_SECONDS, Loop
from baton.engine.core import BatonCore
from baton.engine.description import describe_pooler
from baton.engine.vllm_metrics import VllmMetrics
from baton.scheduling.cost import MAX_SLICE_SECONDS
from baton.v1 import types_pb2 as pb
from baton.v1.engine_pb2 import EngineEvent, Submit
from baton.vllm_forms.arrays import array_message
from baton.vllm_forms.params import engine_request


class _Job(NamedTuple):
    tokens: int
    queued_at: float


class PoolingJobs:
    def __init__(self, core: BatonCore, metrics: VllmMetrics) -> None:
        self.event = EngineEvent()
        self._core = core
        self._metrics = metrics
        self._jobs: dict[str, _Job] = {}

    def start(self, submit: Submit, adapter_revision: str) -> None:
        job_id, log = submit.job.job_id, submit.job.log
        try:
            if not log.params.HasField("pooling"):
                raise ValueError("this model does not generate")
            draft = engine_request(log)
            draft.request_id = draft.external_req_id = job_id
            draft.prompt_token_ids = list(log.prompt_token_ids)
            draft.arrival_time = time.time()  # a priority has had its say in the router, among its caller's inputs
            self._core.add_request(self._core.preprocess_add_request(draft)[0])
        except Exception as error:
            self.fail(job_id, pb.FAILURE_CODE_INVALID, one_line(error))
        else:
            self._jobs[job_id] = _Job(len(log.prompt_token_ids), time.monotonic())
            self._metrics.add(draft)

    def stop(self, job_id: str, choice: int | None = None) -> None:
        if self._jobs.pop(job_id, None):
            self._core.abort_requests([job_id])
            self._metrics.abort([job_id])

    def fail(self, job_id: str, code: pb.FailureCode.ValueType, message: str) -> None:
        self.event.outputs.add(job_id=job_id, failure=pb.Failure(code=code, message=message))

    def finish(self, output: EngineCoreOutput, step_began: float) -> None:
        if not (job := self._jobs.pop(output.request_id, None)):
            return
        if output.pooling_output is None:
            self.fail(output.request_id, pb.FAILURE_CODE_INVALID, "the engine could not read the request's media")
            return
        cached = output.prefill_stats.num_cached_tokens if output.prefill_stats else 0
        began = max(step_began, job.queued_at)
        seconds = time.monotonic() - began
        self.event.outputs.add(
            job_id=output.request_id,
            pooled=array_message(output.pooling_output),
            finish_reason="stop",
            usage=pb.Usage(cached_tokens=cached, computed_tokens=job.tokens - cached, first_token_seconds=seconds),
            timings=pb.Timings(queue_seconds=began - job.queued_at, prefill_seconds=seconds),
        )


class PoolingLoop(Loop[PoolingJobs]):
    def __init__(self, core: BatonCore, flags: Sequence[str], channel: Channel) -> None:
        metrics = VllmMetrics(core)
        super().__init__(core, channel, metrics, PoolingJobs(core, metrics))
        self._refit_if_due()
        self._jobs.event.info.CopyFrom(describe_pooler(core, flags))

    def step(self) -> None:
        began, scheduler = time.monotonic(), self._scheduler
        steps, has_computed = self._core.step_fn()
        self._core.post_step(has_computed)
        step = steps.get(0) if steps else None
        for output in step.outputs if step else ():
            self._jobs.finish(output, began)
        if not scheduler.has_unfinished_requests():
            scheduler.fit.rest()
        event, self._jobs.event = self._jobs.event, EngineEvent()
        event.prefilled.update({request.request_id: request.num_computed_tokens for request in scheduler.running})
        event.stats.running, event.stats.waiting = scheduler.get_request_counts()
        event.stats.gap_target_seconds, event.stats.slowdown = MAX_SLICE_SECONDS, round(scheduler.fit.slowdown, 1)
        self._channel.send(event.SerializeToString())
        if step:
            self._metrics.record(step)
        if has_computed:
            self._refit_if_due()

    def idle_seconds(self) -> float:
        return 0.0 if self._scheduler.has_requests() or self._core.batch_queue else HEARTBEAT_SECONDS
