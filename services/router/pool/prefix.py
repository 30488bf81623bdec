"""Pins the prefix that a plan takes from another worker's cache."""

import asyncio
import contextlib
import logging

from baton.common.tasks import wait_at_most
from baton.router.fleet.failure import WorkerFailure
from baton.router.fleet.pin import Pin
from baton.router.pool.reservation import Reservation
from baton.scheduling.holdings import Directory, PendingBlocks
from baton.scheduling.score import WORK_PRICE
from baton.v1.types_pb2 import Job

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 0.1
_LEAST_PIN_SECONDS = 1.0


async def pin_prefix(reservation: Reservation, job: Job, directory: Directory, running_job_id: str) -> Pin | None:
    """Returns None if pinning fails, or takes longer than the prefix is worth. Its tokens are then computed."""
    holder, reader, prefix = reservation.prefix_holder, reservation.prefiller, reservation.plan.prefix
    assert holder, "the plan has no prefix from another worker"
    worth = WORK_PRICE * reader.load.view.cost.prefill_seconds(prefix.tokens - prefix.own_tokens, prefix.own_tokens)
    if prefix.pending:
        last_block = reservation.hashes[prefix.tokens // holder.load.view.block_size - 1]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(worth):
                await _until_computed(prefix.pending, last_block, directory)
    pin = Pin(holder, reader, job.job_id)
    try:
        reply = await holder.pin(job, running_job_id, max(worth, _LEAST_PIN_SECONDS))
        if reply.HasField("disaggregated_params"):
            pin.verify(reply, job)
    except WorkerFailure as failure:
        logger.info("A prefix could not be pinned on %s", failure)
    finally:
        if pin.params is None:
            pin.close()
    return pin if pin.params else None


async def _until_computed(pending: PendingBlocks, block: int, directory: Directory) -> None:
    ended = asyncio.Event()
    pending.on_end.append(ended.set)
    while not (pending.has_ended or directory.cached.holds(pending.slot, block)):
        await wait_at_most(ended, _REPORT_SECONDS)
