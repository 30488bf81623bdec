"""The jobs of an engine that generates. A job may fetch KV before it runs, and may pin KV when it ends."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.request import Request, RequestStatus

from baton.common.errors import one_line
from baton.common.settings import WorkerSettings
from baton.engine.core import BatonCore
from baton.engine.description import describe
from baton.engine.jobs.base import Jobs
from baton.engine.jobs.choices import ChoiceState
from baton.engine.jobs.continuation import continue_log, ends_choice, engine_requests
from baton.engine.jobs.outputs import write_output
from baton.engine.jobs.statuses import ChoiceStatus, JobStatus, is_final, transition
from baton.engine.kv.cache_report import report_cache
from baton.engine.kv.fetches import Fetch, FetchFailed
from baton.engine.kv.handles import is_of_prefix, transfer_params
from baton.engine.kv.pins import Pins
from baton.engine.platform.patches import use_every_grammar_backend
from baton.engine.refusals import refuse_request
from baton.engine.vllm_metrics import VllmMetrics
from baton.scheduling.deadlines import GapTargets
from baton.v1 import types_pb2 as pb
from baton.v1.context_pb2 import PinRequest
from baton.v1.engine_pb2 import Call, EngineCommand, Submit


@dataclass(slots=True)
class _Job:
    status: JobStatus
    choices: dict[int, Request]  # by index, the first choice first
    fetch: Fetch | None

    @property
    def first_choice(self) -> Request:
        return next(iter(self.choices.values()))

    def become(self, status: JobStatus) -> None:
        self.status = transition(self.status, status)


class GenerationJobs(Jobs):
    def __init__(self, core: BatonCore, metrics: VllmMetrics, settings: WorkerSettings, flags: Sequence[str]) -> None:
        super().__init__(core, metrics)
        self._fetch_seconds = settings.lease_seconds
        self._jobs: dict[str, _Job] = {}
        self._pins = Pins(core)
        use_every_grammar_backend(core)
        self.event.info.CopyFrom(describe(core, flags))
        scheduler = self._scheduler
        scheduler.nixl.before_free = self._pin_hand_off
        if scheduler.tiers:
            scheduler.tiers.open(self.event.info.fingerprint.SerializeToString(deterministic=True))
        # From calibration, since a target that followed later steps would loosen just when the worker is loaded.
        scheduler.gaps = GapTargets.of(scheduler.fit.model, settings.gap_target)
        # A long step that runs slowly must still not look like a hang.
        scheduler.lone_steps.most_seconds = min(scheduler.lone_steps.most_seconds, settings.hang_seconds / 4)

    def start(self, submit: Submit, adapter_revision: str) -> None:
        job_id, log = submit.job.job_id, submit.job.log
        try:
            transfer = transfer_params(submit.handle, adapter_revision)
            drafts = engine_requests(submit.job, transfer)
            refuse_request(self._core.vllm_config, drafts[0].sampling_params)
            requests = [self._core.preprocess_add_request(draft)[0] for draft in drafts]
        except Exception as error:
            self.fail(job_id, pb.FAILURE_CODE_INVALID, one_line(error))
            return
        status = ChoiceStatus.PREFILL_ONLY if submit.hold else ChoiceStatus.STARTING
        for choice, draft, request in zip(log.choices, drafts, requests, strict=True):
            state = ChoiceState(job_id, choice.index, log.max_tokens, status, adapter_revision=adapter_revision)
            state.first_choice = None if request is requests[0] else requests[0]
            state.fetches_a_prefix = is_of_prefix(request.kv_transfer_params)
            state.queued_at = submit.sent_at or state.queued_at
            state.take_targets(submit.job)
            continue_log(request, state)
            state.cached_tokens = self._scheduler.kv_cache_manager.get_computed_blocks(request)[1]
            self._core.add_request(request)
            if not state.is_flex:
                self._metrics.add(draft)
        fetch = Fetch(requests[0], submit.lease.valid_until, self._fetch_seconds) if transfer else None
        choices = {request.baton.index: request for request in requests}
        self._jobs[job_id] = _Job(JobStatus.FETCHING if fetch else JobStatus.RUNNING, choices, fetch)

    def stop(self, job_id: str, choice: int | None = None) -> None:
        if job := self._jobs.get(job_id):
            named = (request for index, request in job.choices.items() if choice in (None, index))
            stopped = [request for request in named if not is_final(request.baton.status)]
            request_ids = [request.request_id for request in stopped]
            self._core.abort_requests(request_ids)
            self._metrics.abort(request_ids)
            for request in stopped:
                request.baton.become(ChoiceStatus.ABORTED)
            self._end_if_done(job_id)
        if job_id not in self._jobs:
            self._release(job_id)

    def obey(self, command: EngineCommand) -> None:
        if command.HasField("release"):
            self._release(command.release)
        elif (job := self._jobs.get(command.renew.job_id)) and job.fetch:
            job.fetch.valid_until = command.renew.valid_until

    def call(self, call: Call) -> bytes | None:
        if call.HasField("pin"):
            self._pin_prefix(call.call_id, call.pin)
            return None
        self._core.collective_rpc("connect_peer", args=(call.connect,))
        return b""

    def end_step(self, outputs: Sequence[EngineCoreOutput], began: float) -> None:
        for output in outputs:
            self._take_output(output)
        for job_id in [job_id for job_id, job in self._jobs.items() if job.status is JobStatus.FETCHING]:
            self._check_fetch(job_id)
        self.event.results.extend(self._pins.take_answers())

    def write_state(self) -> None:
        for request in self._scheduler.running:
            if request.is_prefill_chunk:
                state = request.baton
                self.event.prefilled[state.job_id] = state.usage(request.num_computed_tokens).computed_tokens
        self.event.stats.pace_seconds, self.event.stats.gap_target_seconds = self._scheduler.gaps
        self.event.stats.noise = self._scheduler.fit.noise
        report_cache(self._scheduler, self._pins.block_count, self.event)

    def _take_output(self, output: EngineCoreOutput) -> None:
        job_id, _, index = output.request_id.rpartition("/")
        if not (job := self._jobs.get(job_id)):
            return  # another of its choices has failed it in this step
        request = job.choices[int(index)]
        state = request.baton
        if output.finish_reason == FinishReason.ERROR:
            if job.status is JobStatus.FETCHING and state.started_at:
                self.fail(job_id, pb.FAILURE_CODE_TRANSFER_FAILED, "NIXL could not read the blocks")
            else:
                self.fail(job_id, pb.FAILURE_CODE_INVALID, "the engine could not apply the request's grammar or media")
            return
        if state.status is ChoiceStatus.PREFILL_ONLY and not ends_choice(request, self._scheduler.max_model_len):
            state.become(ChoiceStatus.HANDED_OFF)
        elif output.finished:
            state.become(ChoiceStatus.FINISHED)
        elif state.status is ChoiceStatus.STARTING:
            state.become(ChoiceStatus.DECODING)
        message = self.event.outputs.add(job_id=job_id, choice=state.index, token_ids=output.new_token_ids)
        write_output(request, output, message)
        if output.finished:
            self._end_if_done(job_id)

    def _end_if_done(self, job_id: str) -> None:
        if all(is_final(request.baton.status) for request in self._jobs[job_id].choices.values()):
            self._jobs.pop(job_id).become(JobStatus.ENDED)

    def _check_fetch(self, job_id: str) -> None:
        job = self._jobs[job_id]
        assert job.fetch is not None
        try:
            if job.fetch.has_ended(self._scheduler.finished_recving_kv_req_ids, time.monotonic()):
                job.become(JobStatus.RUNNING)
        except FetchFailed as error:
            self.fail(job_id, error.code, str(error))

    def _pin_hand_off(self, request: Request, block_ids: tuple[list[int], ...]) -> None:
        """The connector calls this just before vLLM frees the blocks of a request that has ended."""
        state = request.baton
        has_token = request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
        if state.status is ChoiceStatus.PREFILL_ONLY and state.first_choice is None and has_token:
            self.event.held[state.job_id] = self._pins.pin_prefill(request, block_ids)
            state.pinned_block_ids = block_ids

    def _pin_prefix(self, call_id: int, pin: PinRequest) -> None:
        job = self._jobs.get(pin.running_job_id)
        running = job.choices.get(pin.job.log.choices[0].index) if job else None
        if self._pins.pin_prefix(call_id, pin.job, running):
            self.event.held[pin.job.job_id] = b""
            self.event.results.extend(self._pins.take_answers())
        else:
            self.event.results.add(call_id=call_id)

    def _release(self, name: str) -> None:
        if job := self._jobs.get(name):
            job.first_choice.baton.pinned_block_ids = ()  # its other choices must not copy from them any more
        if self._pins.release(name):
            self.event.freed.append(name)
