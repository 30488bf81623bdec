"""ContextService: pins KV for another worker to fetch. `Prefill` computes it first, and `Pin` finds it in the cache."""

import asyncio
from typing import Any

import grpc

from baton.common.token_log import leading_tokens, token_digest
from baton.v1 import context_pb2 as pb
from baton.v1.context_pb2_grpc import ContextServiceServicer, add_ContextServiceServicer_to_server
from baton.v1.engine_pb2 import Call, EngineCommand, Submit
from baton.v1.generation_pb2 import Stop
from baton.v1.types_pb2 import REQUEST_TYPE_CONTEXT_ONLY, DisaggregatedParams, Job, KvHandle, Output
from baton.worker.kv.handles import BadHandle, Handles
from baton.worker.server import Worker

Context = grpc.aio.ServicerContext[Any, Any]


class ContextService(ContextServiceServicer):
    name = "baton.v1.ContextService"

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._host = worker.host
        self.handles = Handles(worker.settings.lease_seconds, self._free, worker.metrics.expired_handles.inc)

    def add_to(self, server: grpc.aio.Server) -> None:
        add_ContextServiceServicer_to_server(self, server)

    async def Prefill(self, request: pb.PrefillRequest, context: Context) -> pb.PrefillResponse:
        job = request.job
        outputs: asyncio.Queue[Output] = asyncio.Queue(len(job.log.choices) + 1)
        prefix = request.prefix if request.HasField("prefix") else None
        active = self._worker.start_job(Submit(job=job, hold=True), prefix, outputs.put_nowait)
        if active is None:
            return pb.PrefillResponse(failure=outputs.get_nowait().failure)
        is_leased = False
        try:
            by_choice: dict[int, Output] = {}
            for _ in job.log.choices:
                output = await outputs.get()  # the call's deadline and the engine's watchdog both end this wait
                if output.HasField("failure"):
                    return pb.PrefillResponse(failure=output.failure)
                by_choice[output.choice] = output
            response = pb.PrefillResponse(results=[by_choice[choice.index] for choice in job.log.choices])
            if active.handle and not all(result.finish_reason for result in response.results):
                handle = KvHandle(opaque=active.handle, token_count=leading_tokens(job.log))
                response.disaggregated_params.CopyFrom(self._lease(job, handle))
                _add_first_token(response.disaggregated_params, response.results[0])
                is_leased = True
            return response
        finally:
            if not is_leased:
                self._host.stop(Stop(job_id=job.job_id))

    async def Pin(self, request: pb.PinRequest, context: Context) -> pb.PinResponse:
        job, is_leased = request.job, False
        if not (job.log.prompt_token_ids and job.log.choices) or job.job_id in self._host.held:
            return pb.PinResponse()
        try:
            result = await self._host.call(Call(pin=request), self._worker.settings.hang_seconds)
            if not (result.value and job.job_id in self._host.held):
                return pb.PinResponse()
            is_leased = True
            return pb.PinResponse(disaggregated_params=self._lease(job, KvHandle.FromString(result.value)))
        finally:
            if not is_leased:
                self._free(job.job_id)

    async def ClaimHandle(self, request: pb.ClaimHandleRequest, context: Context) -> pb.ClaimHandleResponse:
        try:
            if not self._host.info or request.incarnation != self._host.info.incarnation:
                raise BadHandle("the handle is from an earlier incarnation of this worker")
            if request.context_request_id not in self._host.held:
                raise BadHandle("the handle has expired or been used")
            self.handles.claim(request.context_request_id, request.claimant, request.token_digest)
        except BadHandle as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        return pb.ClaimHandleResponse(lease_seconds=self.handles.lease_seconds)

    async def ReleaseHandle(self, request: pb.ReleaseHandleRequest, context: Context) -> pb.ReleaseHandleResponse:
        self.handles.release(request.context_request_id, request.claimant)
        return pb.ReleaseHandleResponse()

    def _lease(self, job: Job, handle: KvHandle) -> DisaggregatedParams:
        info = self._host.info
        assert info is not None
        handle.token_digest = token_digest(job.log, handle.token_count)
        handle.expires_in_seconds = self.handles.lease_seconds
        self.handles.hold(job.job_id, handle.token_digest)
        return DisaggregatedParams(
            request_type=REQUEST_TYPE_CONTEXT_ONLY,
            context_request_id=job.job_id,
            disaggregated_request_id=job.log.request_id,
            incarnation=info.incarnation,
            fingerprint=info.fingerprint,
            handle=handle,
        )

    def _free(self, name: str) -> None:
        self._host.send(EngineCommand(release=name))


def _add_first_token(params: DisaggregatedParams, first: Output) -> None:
    params.context_usage.CopyFrom(first.usage)
    params.first_token.CopyFrom(Output(choice=first.choice, token_ids=first.token_ids))
    if first.HasField("output_logprobs"):
        params.first_token.output_logprobs.CopyFrom(first.output_logprobs)
