"""The jobs inside an engine: their requests, their held blocks and their transfers."""

import time
from dataclasses import dataclass

from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.request import Request, RequestStatus

from baton.common.errors import one_line
from baton.engine.core import BatonCore
from baton.engine.jobs.choices import EARLIER_TOKENS, ChoiceState, continue_log, engine_requests
from baton.engine.kv.pins import Pins, adapter_revision_of, opaque_handle
from baton.engine.refusals import refuse_request
from baton.engine.vllm_metrics import VllmMetrics
from baton.v1 import types_pb2 as pb
from baton.v1.context_pb2 import PinRequest
from baton.v1.engine_pb2 import EngineEvent, Lease, Submit
from baton.vllm_forms.arrays import write_logprobs


@dataclass(slots=True)
class _Transfer:
    leader: Request
    valid_until: float
    ends_job: bool


@dataclass(slots=True)
class _Held:
    request_id: str
    blocks: int


class EngineJobs:
    def __init__(self, core: BatonCore, metrics: VllmMetrics, transfer_seconds: float) -> None:
        self.event = EngineEvent()
        self._core = core
        self._scheduler = core.scheduler
        self._metrics = metrics
        self._transfer_seconds = transfer_seconds
        self._jobs: dict[str, dict[int, Request]] = {}
        self._held: dict[str, _Held] = {}
        self._transfers: dict[str, _Transfer] = {}
        self._pins = Pins(core)

    def start(self, submit: Submit, adapter_revision: str) -> None:
        job_id, log = submit.job.job_id, submit.job.log
        if submit.handle and adapter_revision and adapter_revision != adapter_revision_of(submit.handle):
            if submit.job.only_reads:
                self._end_without_token(job_id, pb.Usage())
                return
            submit.ClearField("handle")  # its holder read the adapter from other files, so the tokens are computed
        try:
            drafts = engine_requests(submit)
            refuse_request(self._core.vllm_config, drafts[0].sampling_params)
            requests = [self._core.preprocess_add_request(draft)[0] for draft in drafts]
        except Exception as error:
            self.fail(job_id, pb.FAILURE_CODE_INVALID, one_line(error))
            return
        self._jobs[job_id] = {}
        for choice, draft, request in zip(log.choices, drafts, requests, strict=True):
            leader = None if request is requests[0] else requests[0]
            state = ChoiceState(job_id, choice.index, log.max_tokens, submit.hold, leader, not leader)
            state.take_targets(submit.job)
            state.adapter_revision = adapter_revision
            continue_log(request, state)
            self._jobs[job_id][choice.index] = request
            self._core.add_request(request)
            self._metrics.add(draft)
        if submit.handle:
            self._transfers[job_id] = _Transfer(requests[0], submit.lease.valid_until, submit.job.only_reads)

    def stop(self, job_id: str, choice: int | None = None) -> None:
        job = self._jobs.get(job_id, {})
        stopped = [job.pop(index).request_id for index in list(job) if choice in (None, index)]
        self._core.abort_requests(stopped)
        self._metrics.abort(stopped)
        if not job:
            self._jobs.pop(job_id, None)
            self._transfers.pop(job_id, None)
            self.release(job_id)

    def pin(self, call_id: int, request: PinRequest) -> None:
        running = self._jobs.get(request.running_job_id, {}).get(request.job.log.choices[0].index)
        if self._pins.pin(call_id, request.job, running):
            self.event.held[request.job.job_id] = b""
        else:
            self.event.results.add(call_id=call_id)

    def answer_pins(self) -> None:
        self.event.results.extend(self._pins.take_answers())

    def release(self, job_id: str) -> None:
        if job_id in self._held:
            self._scheduler.nixl.release(self._held[job_id].request_id)
        elif self._pins.release(job_id):
            self.event.freed.append(job_id)

    def renew(self, lease: Lease) -> None:
        if transfer := self._transfers.get(lease.job_id):
            transfer.valid_until = lease.valid_until

    def held_blocks(self) -> int:
        return sum(held.blocks for held in self._held.values()) + self._pins.block_count

    def check_transfers(self) -> None:
        """Call it after each step. Blocks that arrive are used and cached only if their lease has held until now."""
        now = time.monotonic()
        for job_id, transfer in list(self._transfers.items()):
            leader, state = transfer.leader, transfer.leader.baton
            reading = leader.status == RequestStatus.WAITING_FOR_REMOTE_KVS
            if leader.is_finished() or (state.started_at and not reading):
                del self._transfers[job_id]  # all of it was in the cache
            elif now > transfer.valid_until:
                self.fail(job_id, pb.FAILURE_CODE_BAD_HANDLE, "the handle's lease ran out before it was read")
            elif leader.request_id in self._scheduler.finished_recving_kv_req_ids:
                state.transfer_seconds = now - state.started_at
                del self._transfers[job_id]
                if transfer.ends_job:
                    self._scheduler.cache_what_was_read(leader)
                    usage = state.usage(leader.num_computed_tokens)
                    usage.transfer_seconds = state.transfer_seconds
                    self._end_without_token(job_id, usage)
            elif reading and now - state.started_at > self._transfer_seconds:
                self.fail(job_id, pb.FAILURE_CODE_TRANSFER_FAILED, "the KV transfer did not end")

    def add_output(self, output: EngineCoreOutput) -> None:
        job_id, _, index = output.request_id.rpartition("/")
        request = self._jobs.get(job_id, {}).get(int(index))
        if output.kv_transfer_params:
            groups = self._scheduler.kv_cache_manager.get_block_ids(output.request_id)
            self._held[job_id] = _Held(output.request_id, sum(len(group) - group.count(0) for group in groups))
            revision = request.baton.adapter_revision if request else ""
            self.event.held[job_id] = opaque_handle(output.kv_transfer_params, revision)
        if request is None:
            self.release(job_id)
        elif output.finish_reason != FinishReason.ERROR:
            self._write_output(request, output)
        elif job_id in self._transfers and request.baton.started_at:
            self.fail(job_id, pb.FAILURE_CODE_TRANSFER_FAILED, "NIXL could not read the blocks")
        else:
            self.fail(job_id, pb.FAILURE_CODE_INVALID, "the engine could not apply the request's grammar or media")

    def note_progress(self) -> None:
        for job_id, held in list(self._held.items()):
            if held.request_id not in self._scheduler.requests:
                del self._held[job_id]
                self.event.freed.append(job_id)
        for request in self._scheduler.running:
            if request.is_prefill_chunk:
                state = request.baton
                self.event.prefilled[state.job_id] = state.usage(request.num_computed_tokens).computed_tokens

    def _end_without_token(self, job_id: str, usage: pb.Usage) -> None:
        self.stop(job_id)
        self.event.outputs.add(job_id=job_id, finish_reason="stop", timings=pb.Timings(), usage=usage)

    def _write_output(self, request: Request, output: EngineCoreOutput) -> None:
        state = request.baton
        message = self.event.outputs.add(job_id=state.job_id, choice=state.index, token_ids=output.new_token_ids)
        if output.new_logprobs is not None:
            write_logprobs(output.new_logprobs, message.output_logprobs)
        if output.new_prompt_logprobs_tensors is not None:
            write_logprobs(output.new_prompt_logprobs_tensors, message.input_logprobs)
        if state.first_output_at is None:
            state.first_output_at = time.monotonic()
            if state.leads:
                earlier = len(request.sampling_params.extra_args[EARLIER_TOKENS])  # the last of them never had KV
                message.usage.CopyFrom(state.usage(request.num_prompt_tokens + max(0, earlier - 1)))
                message.usage.transfer_seconds = state.transfer_seconds or 0.0
                message.usage.first_token_seconds = state.first_output_at - state.started_at
                if output.prefill_stats:
                    message.usage.cache_written_tokens = output.prefill_stats.num_cache_creation_tokens
        if request.num_preemptions > state.reported_preemptions and not state.lost_tokens:
            message.preemptions = request.num_preemptions - state.reported_preemptions
            message.recomputed_tokens = state.recomputed_tokens
            state.reported_preemptions, state.recomputed_tokens = request.num_preemptions, 0
        if output.finish_reason is None:
            return
        message.timings.CopyFrom(state.timings(time.monotonic()))
        if not state.handed_off:
            message.finish_reason = str(output.finish_reason)
        if isinstance(output.stop_reason, int):
            message.stop_token_id = output.stop_reason
        elif output.stop_reason:
            message.stop_text = output.stop_reason
        job = self._jobs[state.job_id]
        del job[state.index]
        if not job:
            del self._jobs[state.job_id]

    def fail(self, job_id: str, code: pb.FailureCode.ValueType, message: str) -> None:
        self.stop(job_id)
        self.event.outputs.add(job_id=job_id, failure=pb.Failure(code=code, message=message))
