"""Feeds the engine's cost fit with what its steps, fetches and restores have taken."""

from typing import Any

from baton.scheduling.fit import StepWork


def work_of(scheduler: Any, output: Any) -> StepWork | None:
    """Returns None for a step without tokens."""
    if not output.total_num_scheduled_tokens:
        return None
    work = StepWork()
    for request_id, tokens in output.num_scheduled_tokens.items():
        request = scheduler.requests[request_id]
        work.add(tokens, request.num_computed_tokens - tokens, decoding=tokens <= 1 + scheduler.num_spec_tokens)
        work.has_adapter |= request.lora_request is not None
    return work


def learn_costs(scheduler: Any, connector_output: Any) -> None:
    """Call it as a step ends."""
    fit, tiers = scheduler.fit, scheduler.tiers
    work, seconds = scheduler.step_clock.end()
    if work:
        scheduler.peers.learn(work, seconds)
    if tiers and (restores := tiers.take_restores()):
        fit.add_restore(*restores)
    reads = getattr(connector_output, "kv_connector_worker_meta", None)
    if reads and tiers:
        reads = reads.metadata[0]
    for request_id, bounds in reads.bounds.items() if reads else ():
        fit.add_transfer(scheduler.requests[request_id].baton.fetched_tokens, *bounds)
