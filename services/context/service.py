"""ContextService: compute a prompt, return its first token, and hold its blocks for a reader."""

import asyncio
from typing import Any

import grpc

from baton.common.token_log import leading_tokens, token_digest
from baton.v1 import context_pb2 as pb
from baton.v1.context_pb2_grpc import ContextServiceServicer, add_ContextServiceServicer_to_server
from baton.v1.engine_pb2 import EngineCommand, Submit
from baton.v1.generation_pb2 import Stop
from baton.v1.types_pb2 import REQUEST_TYPE_CONTEXT_ONLY, DisaggregatedParams, Job, KvHandle, Output
from baton.worker.kv.handles import BadHandle, Handles
from baton.worker.server import Worker

Context = grpc.aio.ServicerContext[Any, Any]


class ContextService(ContextServiceServicer):
    name = "baton.v1.ContextService"

    def __init__(self, worker: Worker) -> None:
        self._host = worker.host
        self.handles = Handles(worker.settings.lease_seconds, self._free, worker.metrics.expired_handles.inc)

    def add_to(self, server: grpc.aio.Server) -> None:
        add_ContextServiceServicer_to_server(self, server)

    async def Prefill(self, request: pb.PrefillRequest, context: Context) -> pb.PrefillResponse:
        job = request.job
        outputs: asyncio.Queue[Output] = asyncio.Queue(len(job.log.choices) + 1)
        active = self._host.accept(job, "context", outputs.put_nowait)
        if active is None:
            return pb.PrefillResponse(failure=outputs.get_nowait().failure)
        handed_off = False
        try:
            self._host.submit(Submit(job=job, hold=True))
            by_choice: dict[int, Output] = {}
            for _ in job.log.choices:
                output = await outputs.get()  # the call's deadline and the engine's watchdog both end this wait
                if output.HasField("failure"):
                    return pb.PrefillResponse(failure=output.failure)
                by_choice[output.choice] = output
            response = pb.PrefillResponse(results=[by_choice[choice.index] for choice in job.log.choices])
            if active.handle and not all(result.finish_reason for result in response.results):
                response.disaggregated_params.CopyFrom(self._hold(job, response.results[0], active.handle))
                handed_off = True
            return response
        finally:
            if not handed_off:
                self._host.stop(Stop(job_id=job.job_id))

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

    def _hold(self, job: Job, first: Output, opaque: bytes) -> DisaggregatedParams:
        info, token_count = self._host.info, leading_tokens(job.log)
        assert info is not None
        digest = token_digest(job.log, token_count)
        self.handles.hold(job.job_id, digest)
        return DisaggregatedParams(
            request_type=REQUEST_TYPE_CONTEXT_ONLY,
            context_request_id=job.job_id,
            disaggregated_request_id=job.log.request_id,
            first_token=Output(
                choice=first.choice,
                token_ids=first.token_ids,
                logprobs=first.logprobs,
                output_logprobs=first.output_logprobs if first.HasField("output_logprobs") else None,
            ),
            context_usage=first.usage,
            incarnation=info.incarnation,
            fingerprint=info.fingerprint,
            handle=KvHandle(
                opaque=opaque,
                token_count=token_count,
                token_digest=digest,
                expires_in_seconds=self.handles.lease_seconds,
            ),
        )

    def _free(self, name: str) -> None:
        self._host.send(EngineCommand(release=name))
