"""Has another worker pin the prefix that a plan starts from."""

import asyncio
import contextlib
import logging

from baton.common.tasks import wait_at_most
from baton.router.fleet.connection import Connection
from baton.router.fleet.failure import WorkerFailure
from baton.router.fleet.verify import verified_params
from baton.router.pool.reservation import Reservation
from baton.scheduling.holdings import Directory, PendingBlocks
from baton.scheduling.score import WORK_PRICE
from baton.v1.types_pb2 import DisaggregatedParams, Job

logger = logging.getLogger(__name__)

REPORT_SECONDS = 0.1
_LEAST_PIN_SECONDS = 1.0


async def borrow(
    reservation: Reservation, job: Job, directory: Directory, running_job_id: str = ""
) -> DisaggregatedParams | None:
    """None if the prefix cannot be had in the time that it is worth. The reservation owns the pin."""
    source, reader, prefix = reservation.source, reservation.prefiller, reservation.plan.prefix
    if source is None:
        return None
    worth = WORK_PRICE * reader.load.view.cost.prefill_seconds(prefix.tokens - prefix.own_tokens, prefix.own_tokens)
    if prefix.pending:
        last_block = reservation.hashes[prefix.tokens // source.load.view.block_size - 1]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(worth):
                await _until_computed(prefix.pending, last_block, directory)
    reservation.for_prefill.enter_context(source.handle(job.job_id))
    return await pin(source, reader, job, worth, running_job_id)


async def pin(
    source: Connection, reader: Connection, job: Job, seconds: float, running_job_id: str = ""
) -> DisaggregatedParams | None:
    """The caller owns the handle of the job's id."""
    try:
        reply = await source.pin(job, running_job_id, max(seconds, _LEAST_PIN_SECONDS))
        if not reply.HasField("disaggregated_params"):
            return None
        params = verified_params(reply, job, source.id, source.report.info, reader.report.info)
    except WorkerFailure as failure:
        logger.info("A prefix could not be pinned on %s", failure)
        return None
    params.worker_address = source.address
    return params


async def _until_computed(pending: PendingBlocks, block: int, directory: Directory) -> None:
    ended = asyncio.Event()
    pending.on_end.append(ended.set)
    while not (pending.has_ended or directory.cached.holds(pending.slot, block)):
        await wait_at_most(ended, REPORT_SECONDS)
