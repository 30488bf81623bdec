"""vLLM's requests, as the step plan sees them."""

import math
from collections.abc import Sequence

from vllm.v1.request import Request, RequestStatus

from baton.engine.jobs.choices import EARLIER_TOKENS
from baton.scheduling.cost import CostModel
from baton.scheduling.deadlines import GapTargets, default_first_token_target
from baton.scheduling.step_plan import Prefill, Streams


def as_prefill(request: Request, known_tokens: int, cost: CostModel, now: float) -> Prefill[Request]:
    """A stream that is computed again has had its first token, so its own target for that no longer counts."""
    state = request.baton
    return Prefill(
        request,
        known_tokens,
        remaining_tokens=request.num_tokens - known_tokens,
        waited_seconds=now - state.waiting_since,
        target_seconds=state.first_token_target or default_first_token_target(cost, request.num_tokens),
        own_target_seconds=None if request.num_output_tokens else state.own_first_token_target,
        caller=state.caller,
        priority=request.priority,
    )


def first_token_target(request: Request, cost: CostModel) -> float:
    """The earliest of a new prompt's targets that the engine could meet."""
    prefill = as_prefill(request, 0, cost, 0.0)
    own = prefill.own_target_seconds or 0.0
    return min(own, prefill.target_seconds) if own > cost.step + prefill.work(cost) else prefill.target_seconds


def as_streams(requests: Sequence[Request], cost: CostModel, gaps: GapTargets, now: float) -> Streams:
    """Token k of a stream with its own pace is due k paces after its first, so one that is ahead has slack to give."""
    context_tokens = sum(each.num_tokens for each in requests)
    fastest_pace = cost.decode_seconds(len(requests), context_tokens)
    slack: dict[str, float] = {}
    lead = waited = 0.0
    for request in requests:
        state = request.baton
        if not state.first_output_at:
            if request.status != RequestStatus.RUNNING:  # it joins with this step, as after a hand-off
                waited = max(waited, now - state.waiting_since)
            continue
        tokens = request.num_output_tokens - len(request.sampling_params.extra_args[EARLIER_TOKENS])
        lead = min(lead, state.first_output_at + (tokens - 1) * gaps.pace - now)
        if state.own_pace and state.own_pace > fastest_pace:
            due = state.first_output_at + tokens * state.own_pace
            slack[state.caller] = min(due - now, slack.get(state.caller, math.inf))
    return Streams(len(requests), context_tokens, gaps.slack(lead, waited), slack)
