"""With `n` choices, the first computes or fetches the prompt, and the others wait for it and share its blocks."""

from collections.abc import Collection
from typing import Any

from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy
from vllm.v1.request import Request, RequestStatus


def waits_for_first_choice(request: Request, fetched_ids: Collection[str]) -> bool:
    first = request.baton.shares_from
    if first is None or first.is_finished():
        return False
    if first.status == RequestStatus.WAITING_FOR_REMOTE_KVS and first.request_id not in fetched_ids:
        return True
    return bool(first.num_computed_tokens < max(1, first.num_prompt_tokens - 1))


def shareable_tokens(request: Request) -> int:
    """How many tokens a choice can take from the first choice. It must compute the last one, to sample from it."""
    first = request.baton.shares_from
    return int(min(first.num_computed_tokens, request.num_prompt_tokens, request.num_tokens - 1)) if first else 0


def take_block_copies(request: Request, cache: Any, block_size: int) -> list[KVCacheBlockCopy]:
    """The prefix cache shares whole blocks. These copies give a choice the prompt's last, partial one."""
    state = request.baton
    tokens, state.copy_tokens = state.copy_tokens, range(0)
    if not tokens:
        return []
    first = state.first_choice
    (source,) = first.baton.pinned_block_ids or cache.get_block_ids(first.request_id)
    (target,) = cache.get_block_ids(request.request_id)
    blocks = range(tokens[0] // block_size, tokens[-1] // block_size + 1)
    return [KVCacheBlockCopy(source[block], target[block]) for block in blocks]
