"""Asks the RAM and disk tiers about waiting requests, before a step is planned."""

from typing import Any

from vllm.v1.request import Request

from baton.engine.jobs.statuses import QueueStatus
from baton.engine.kv.fetches import has_unread_handle

# A read from the disk begins and ends between steps, so even the shortest may take this long.
_RESTORE_SLACK_SECONDS = 0.5
_LOOK_UPS_IN_A_STEP = 8  # each takes about a millisecond


def look_up_tiers(scheduler: Any, requests: list[Request], now: float) -> tuple[list[Request], list[Request]]:
    """Returns the requests that are not waiting for a tier's answer, and those of them that a tier can restore.

    After a miss, a request is not looked up again until it is offered to vLLM, which looks once more itself.
    """
    unknown = (each for each in requests if each.baton.queue_status is not QueueStatus.TO_COMPUTE)
    sought = [each for each in unknown if not has_unread_handle(each)]
    unanswered, restorable = set(sought[_LOOK_UPS_IN_A_STEP:]), []
    for request in sought[:_LOOK_UPS_IN_A_STEP]:
        tokens = _restorable_tokens(scheduler, request, now)
        if tokens is None:
            unanswered.add(request)
        elif tokens:
            restorable.append(request)
        elif request.baton.queue_status is QueueStatus.QUEUED:
            request.baton.move_in_queue(QueueStatus.TO_COMPUTE)
    return [each for each in requests if each not in unanswered], restorable


def _restorable_tokens(scheduler: Any, request: Request, now: float) -> int | None:
    """Returns None while the request waits for the disk. It waits for about as long as computing would take."""
    state = request.baton
    if state.shares_from:
        return 0
    cached = scheduler.kv_cache_manager.get_computed_blocks(request)[1]
    patience = scheduler.fit.at_present.prefill_seconds(request.num_tokens - cached, cached) + _RESTORE_SLACK_SECONDS
    scheduler.tiers.skip_slow_disk(request, request.num_tokens - cached, patience)
    tokens: int | None = scheduler.tiers.look_up(request, cached - cached % scheduler.block_size)
    if tokens:
        state.restore_deadline = None  # from here on it waits for room, not for the disk
    elif tokens is None and state.restore_deadline is None:
        state.restore_deadline = now + patience
    return tokens
