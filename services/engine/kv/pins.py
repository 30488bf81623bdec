"""Cached blocks that the engine keeps for another one to read."""

from collections import deque
from typing import Any

import msgspec
from vllm.v1.request import Request, RequestStatus

from baton.common.token_log import leading_tokens
from baton.engine.core import BatonCore
from baton.engine.jobs.choices import PINNED, engine_requests
from baton.v1.engine_pb2 import CallResult, Submit
from baton.v1.types_pb2 import Job, KvHandle

_ADAPTER_REVISION = "baton_adapter_revision"


def opaque_handle(transfer: dict[str, Any], adapter_revision: str) -> bytes:
    return msgspec.msgpack.encode(transfer | {_ADAPTER_REVISION: adapter_revision})


def adapter_revision_of(opaque: bytes) -> str:
    return str(msgspec.msgpack.decode(opaque).get(_ADAPTER_REVISION, ""))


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

    def pin(self, call_id: int, job: Job, running: Request | None) -> bool:
        """Returns whether it holds anything. `running` has the same log, and lends its last, partial block too."""
        revision = self._core.adapter_revisions.apply(job.log)
        blocks, tokens = self._find(job, running) if self._scheduler.can_pin else ([], 0)
        spare = self._cache.block_pool.get_num_free_blocks() - sum(not block.ref_cnt for block in blocks)
        if not tokens or job.job_id in self._blocks or (spare < len(self._scheduler.running) and not running):
            return False  # the worker's own streams must not lose their room to a loan
        self._cache.block_pool.touch(blocks)
        self._blocks[job.job_id] = blocks
        opaque = self._scheduler.nixl.handle(job.job_id, [block.block_id for block in blocks], tokens) | {PINNED: True}
        handle = KvHandle(opaque=opaque_handle(opaque, revision), token_count=tokens)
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
        blocks = self._blocks.pop(name, [])
        self._cache.block_pool.free_blocks(blocks[::-1])  # the end of a prefix is evicted first
        return bool(blocks)

    def _find(self, job: Job, running: Request | None) -> tuple[list[Any], int]:
        if running and running.status == RequestStatus.RUNNING:
            tokens = min(running.num_computed_tokens, leading_tokens(job.log) - 1)
            (blocks,) = self._cache.get_blocks(running.request_id).blocks
            return list(blocks[: -(-tokens // self._scheduler.block_size)]), tokens
        # vLLM's own hashes, which cover the adapter, the images and the salt.
        draft = engine_requests(Submit(job=job))[0]
        request = Request.from_engine_core_request(draft, self._core.request_block_hasher)
        request.append_output_token_ids(list(job.log.choices[0].output_token_ids))
        found, tokens, _ = self._cache.get_computed_blocks(request)
        return list(found.blocks[0]), tokens
