"""How many of an engine's cache blocks flex work may hold."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from vllm.v1.request import Request

from baton.engine.kv.eviction_order import EvictionOrder
from baton.engine.platform.patches import evict_in_order
from baton.scheduling.views import RESERVED_OUTPUT_TOKENS

# A busy cache is always full of recent prefixes. Flex work may evict the oldest for this share, or it could never run.
_LEAST_SHARE = 1 / 8


class FlexRoom:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._cache = scheduler.kv_cache_manager
        self._order = EvictionOrder(self._cache.block_pool)
        self._least_blocks = int(_LEAST_SHARE * self._cache.block_pool.num_gpu_blocks)
        # A stream may need a block in each group of layers, for this step and for one under way.
        self._blocks_of_a_stream = 2 * len(scheduler.kv_cache_config.kv_cache_groups)
        evict_in_order(self._cache.block_pool, self._order)

    @property
    def held_blocks(self) -> int:
        return len(self._order.flex_in_use)

    def begin_step(self) -> None:
        self._order.begin_step()

    def note_step(self, output: Any, flex_ids: set[str]) -> None:
        known = output.scheduled_cached_reqs
        gained = [(each.req_id, each.block_ids) for each in output.scheduled_new_reqs]
        gained += zip(known.req_ids, known.new_block_ids, strict=True)
        # Flex requests first: a block that both tiers have gained in one step is not flex work's.
        for request_id, groups in sorted(gained, key=lambda each: each[0] not in flex_ids):
            for block_ids in groups or ():
                self._order.note_use(block_ids, is_flex=request_id in flex_ids)

    def needed_by_others(self, running: Sequence[Request], offered: Iterable[Request]) -> int:
        prompts = self._unprefilled_blocks(running)
        return int(prompts + sum(self.look_up(each)[1] for each in offered) + self._blocks_of_a_stream * len(running))

    def is_in_the_way(self, needed: int, flex_requests: int, now: float) -> bool:
        """Whether the others would lack `needed` blocks, or would have to evict their own recent prefixes for them."""
        is_over_its_share = flex_requests > 1 and self.held_blocks > self._least_blocks
        return needed > (self._order.spare_blocks(now) if is_over_its_share else self._order.num_free_blocks)

    def blocks_left(self, needed: int, running: Sequence[Request], now: float) -> tuple[int, int]:
        """The blocks that are left for more flex work once `running` has grown, and those that a lone request has."""
        free = self._order.num_free_blocks - needed
        allowed = max(self._order.spare_blocks(now) - needed, self._least_blocks - self.held_blocks)
        prompts = self._unprefilled_blocks(running)
        return min(free, allowed) - prompts - sum(map(self.growth, running)), free

    def look_up(self, request: Request) -> tuple[int, int]:
        """The cached tokens of a waiting request, and the free blocks that it would take."""
        found, tokens, _ = self._cache.get_computed_blocks(request)
        shared = sum(bool(block.ref_cnt) and not block.is_null for group in found.blocks for block in group)
        return tokens, max(0, self._scheduler._request_remaining_blocks(request) - shared)

    def growth(self, request: Request) -> int:
        """The blocks that its output will take, as far ahead as the router reserves room."""
        if request.pooling_params or not self._scheduler.layout.grows:
            return 0
        tokens = min(request.max_tokens - request.num_output_tokens, RESERVED_OUTPUT_TOKENS)
        return math.ceil(tokens / float(self._scheduler.layout.tokens_per_block))

    def _unprefilled_blocks(self, running: Sequence[Request]) -> int:
        return sum(self._scheduler._request_remaining_blocks(each) for each in running if each.is_prefill_chunk)
