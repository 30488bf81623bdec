"""The jobs of an engine that embeds, scores or classifies. A job has one output, and leaves no KV to pin."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from vllm.v1.engine import EngineCoreOutput

from baton.common.errors import one_line
from baton.engine.core import BatonCore
from baton.engine.description import describe_pooler
from baton.engine.jobs.base import Jobs
from baton.engine.vllm_metrics import VllmMetrics
from baton.scheduling.cost import MAX_SLICE_SECONDS
from baton.scheduling.deadlines import default_first_token_target
from baton.v1 import types_pb2 as pb
from baton.v1.engine_pb2 import Submit
from baton.vllm_forms.arrays import array_message
from baton.vllm_forms.params import engine_request


class _Job(NamedTuple):
    tokens: int
    queued_at: float


class PoolingJobs(Jobs):
    def __init__(self, core: BatonCore, metrics: VllmMetrics, flags: Sequence[str]) -> None:
        super().__init__(core, metrics)
        self.event.info.CopyFrom(describe_pooler(core, flags))
        self._jobs: dict[str, _Job] = {}

    def start(self, submit: Submit, adapter_revision: str) -> None:
        job_id, log = submit.job.job_id, submit.job.log
        try:
            if not log.params.HasField("pooling"):
                raise ValueError("this model does not generate")
            draft = engine_request(log)
            draft.request_id = draft.external_req_id = job_id
            draft.prompt_token_ids = list(log.prompt_token_ids)
            draft.arrival_time = time.time()  # no priority is set, since the router has already applied it
            self._core.add_request(request := self._core.preprocess_add_request(draft)[0])
        except Exception as error:
            self.fail(job_id, pb.FAILURE_CODE_INVALID, one_line(error))
        else:
            self._jobs[job_id] = _Job(len(log.prompt_token_ids), time.monotonic())
            if submit.job.is_flex:
                self._scheduler.flex.requests[request] = None
            else:
                default = default_first_token_target(self._scheduler.fit.model, request.num_tokens)
                self._scheduler.flex.planner.note_arrival(
                    submit.job.first_token_target_seconds or default, time.monotonic()
                )
                self._metrics.add(draft)

    def stop(self, job_id: str, choice: int | None = None) -> None:
        if self._jobs.pop(job_id, None):
            self._core.abort_requests([job_id])
            self._metrics.abort([job_id])

    def end_step(self, outputs: Sequence[EngineCoreOutput], began: float) -> None:
        for output in outputs:
            self._finish(output, began)

    def write_state(self) -> None:
        self.event.prefilled.update({each.request_id: each.num_computed_tokens for each in self._scheduler.running})
        self.event.stats.gap_target_seconds = MAX_SLICE_SECONDS

    def _finish(self, output: EngineCoreOutput, step_began: float) -> None:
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
