"""Tells the worker, and through it the routers, how full the cache and its tiers are and what has changed in them."""

from typing import Any

from vllm.v1.request import RequestStatus

from baton.v1.engine_pb2 import EngineEvent


def report_cache(scheduler: Any, pinned_blocks: int, event: EngineEvent) -> None:
    layout, pool, stats = scheduler.layout, scheduler.kv_cache_manager.block_pool, event.stats
    running, waiting = (
        [request for request in each if not request.baton.is_flex] for each in (scheduler.running, scheduler.waiting)
    )
    computed = sum(request.num_computed_tokens for request in running) if layout.grows else 0
    stats.kv_used_tokens = layout.tokens(pool.num_gpu_blocks - 1 - pool.get_num_free_blocks())  # one block is null
    stats.kv_committed_tokens = layout.tokens(scheduler.committed_blocks.count - 1)
    stats.kv_flex_tokens = layout.tokens(scheduler.flex.room.held_blocks)
    stats.kv_shared_tokens = max(0, computed - (stats.kv_used_tokens - stats.kv_flex_tokens))
    stats.kv_held_tokens = layout.tokens(pinned_blocks)
    stats.preempted = sum(request.status == RequestStatus.PREEMPTED for request in waiting)
    if cache_events := scheduler.kv_event_publisher.blocks.take():
        event.cache_events.CopyFrom(cache_events)
    if tiers := scheduler.tiers:
        stats.tiers.extend(tiers.use())
        if tier_events := tiers.take_changes():
            event.tier_events.CopyFrom(tier_events)
