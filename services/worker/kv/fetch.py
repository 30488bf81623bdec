"""The reader's side of a pin."""

import contextlib
import time

import grpc

from baton.common.fingerprint import kv_difference
from baton.common.tasks import wait_at_most
from baton.common.token_log import token_digest
from baton.v1 import types_pb2 as pb
from baton.v1.context_pb2 import ClaimHandleRequest, ReleaseHandleRequest
from baton.v1.engine_pb2 import EngineCommand, Lease, Submit
from baton.worker.host import EngineHost
from baton.worker.jobs import ActiveJob
from baton.worker.kv.peers import Peers

_CALL_SECONDS = 3.0
# The engine stops trusting a lease this early, in case the holder's clock runs fast.
_TRUSTED_SHARE = 0.9


async def fetch_and_run(
    submit: Submit, active: ActiveJob, params: pb.DisaggregatedParams, host: EngineHost, peers: Peers
) -> None:
    """Claims the handle, submits the job with it, and renews the lease while the engine may still read.

    The release lets the holder overwrite the blocks, so it waits until the job has had an output or has been stopped.
    """
    job, holder = submit.job, peers.stub(params.worker_address)
    claim = ClaimHandleRequest(
        context_request_id=params.context_request_id,
        incarnation=params.incarnation,
        claimant=job.job_id,
        token_digest=token_digest(job.log, params.handle.token_count),
    )

    async def renew() -> tuple[Lease, float]:
        asked = time.monotonic()
        seconds = (await holder.ClaimHandle(claim, timeout=_CALL_SECONDS, metadata=peers.metadata)).lease_seconds
        return Lease(job_id=job.job_id, valid_until=asked + _TRUSTED_SHARE * seconds), seconds

    try:
        if why := _mismatch(params, host):
            host.jobs.fail(job.job_id, pb.FAILURE_CODE_BAD_HANDLE, why)
            return
        try:
            lease, seconds = await renew()
        except grpc.aio.AioRpcError as error:
            host.jobs.fail(job.job_id, pb.FAILURE_CODE_BAD_HANDLE, f"cannot claim the handle: {error.details()}")
            return
        if active.status.is_final:
            return
        host.submit(Submit(job=job, hold=submit.hold, handle=params.handle.opaque, lease=lease))
        while not await wait_at_most(active.past_start, seconds / 4):
            # If the blocks are still unread when the lease runs out, the engine fails the job.
            with contextlib.suppress(grpc.aio.AioRpcError):
                host.send(EngineCommand(renew=(await renew())[0]))
    finally:
        release = ReleaseHandleRequest(context_request_id=params.context_request_id, claimant=job.job_id)
        with contextlib.suppress(grpc.aio.AioRpcError):
            await holder.ReleaseHandle(release, timeout=_CALL_SECONDS, metadata=peers.metadata)


def _mismatch(params: pb.DisaggregatedParams, host: EngineHost) -> str | None:
    if params.request_type != pb.REQUEST_TYPE_GENERATION_ONLY:
        return "the params' request_type is not GENERATION_ONLY"
    why = host.info and kv_difference(params.fingerprint, host.info.fingerprint)
    return f"the handle's {why}" if why else None
