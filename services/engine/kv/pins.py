"""A pin keeps blocks for another engine to fetch, until it is released. A hand-off is a pin of a finished prefill."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from vllm.v1.request import Request, RequestStatus

from baton.common.token_log import leading_tokens
from baton.engine.core import BatonCore
from baton.engine.jobs.continuation import engine_requests
from baton.engine.kv.handles import encode_handle
from baton.v1.engine_pb2 import CallResult
from baton.v1.types_pb2 import Job, KvHandle


class Pins:
    """A pin is a reference on each block, so the blocks outlive their request and cannot be evicted."""

    def __init__(self, core: BatonCore) -> None:
        self._core = core
        self._scheduler = core.scheduler
        self._cache = core.scheduler.kv_cache_manager
        self._blocks: dict[str, list[Any]] = {}
        self._unanswered: deque[tuple[int, CallResult]] = deque()

    @property
    def block_count(self) -> int:
        return sum(map(len, self._blocks.values()))

    def pin_prefill(self, request: Request, block_ids: Sequence[list[int]]) -> bytes:
        """Returns the handle. It works with every kind of cache, as the request still has its windows and states."""
        state = request.baton
        self._pin(state.job_id, self._cache.get_blocks(request.request_id).blocks)
        transfer = self._scheduler.nixl.handle(state.job_id, block_ids, request.num_computed_tokens)
        return encode_handle(transfer, state.adapter_revision, of_prefix=False)

    def pin_prefix(self, call_id: int, job: Job, running: Request | None) -> bool:
        """Returns whether it pinned anything. If `running` continues the same log, its partial block is pinned too."""
        revision = self._core.adapter_revisions.apply(job.log)
        blocks, tokens = self._find(job, running) if self._scheduler.can_pin else ([], 0)
        spare = self._cache.block_pool.get_num_free_blocks() - sum(not block.ref_cnt for block in blocks)
        is_running = running is not None and not running.is_finished()
        if not tokens or job.job_id in self._blocks or (spare < len(self._scheduler.running) and not is_running):
            return False  # the worker's own streams must not lose their room to a pin
        self._pin(job.job_id, [blocks])
        transfer = self._scheduler.nixl.handle(job.job_id, ([block.block_id for block in blocks],), tokens)
        handle = KvHandle(opaque=encode_handle(transfer, revision, of_prefix=True), token_count=tokens)
        # vLLM counts a block as computed once its step is scheduled, so the reader must wait for the steps under way.
        answer = CallResult(call_id=call_id, value=handle.SerializeToString())
        self._unanswered.append((self._scheduler.step_clock.steps_begun, answer))
        return True

    def take_answers(self) -> list[CallResult]:
        answers = []
        while self._unanswered and self._unanswered[0][0] <= self._scheduler.step_clock.steps_ended:
            answers.append(self._unanswered.popleft()[1])
        return answers

    def release(self, name: str) -> bool:
        if name not in self._blocks:
            return False
        self._cache.block_pool.free_blocks(self._blocks.pop(name))
        return True

    def _pin(self, name: str, groups: Sequence[Sequence[Any]]) -> None:
        self.release(name)  # a job's id may be used again
        # In the order in which they are freed and then evicted: the end of a prefix first.
        self._blocks[name] = [block for group in groups for block in reversed(group) if not block.is_null]
        self._cache.block_pool.touch(self._blocks[name])

    def _find(self, job: Job, running: Request | None) -> tuple[list[Any], int]:
        if running and running.status == RequestStatus.RUNNING:
            tokens = min(running.num_computed_tokens, leading_tokens(job.log) - 1)
            (blocks,) = self._cache.get_blocks(running.request_id).blocks
            return list(blocks[: -(-tokens // self._scheduler.block_size)]), tokens
        # vLLM's own hashes, which cover the adapter, the images and the salt.
        request = Request.from_engine_core_request(engine_requests(job)[0], self._core.request_block_hasher)
        request.append_output_token_ids(list(job.log.choices[0].output_token_ids))
        found, tokens, _ = self._cache.get_computed_blocks(request)
        return list(found.blocks[0]), tokens
