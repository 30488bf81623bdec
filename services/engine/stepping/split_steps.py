"""Makes a shared prefill's rounds into steps. vLLM schedules a whole round, and its runner gets only our range."""

import contextlib
import time
from collections.abc import Collection, Iterator
from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.platforms import current_platform
from vllm.v1.request import Request

from baton.engine.kv.connector_config import nixl_and_tiers
from baton.engine.stepping.layer_link import LayerLink
from baton.engine.stepping.split_member import SplitMember
from baton.scheduling.fit import StepWork
from baton.v1.types_pb2 import Split


class SplitSteps:
    """An engine takes part in one split at a time, and only while it has nothing else to do."""

    def __init__(self, scheduler: Any, connector: Any) -> None:
        self._scheduler = scheduler
        self._connector = connector
        self._link = LayerLink(connector.connector_worker)
        self._request: Any = None
        self._member: SplitMember | None = None
        self._is_in_round = False
        self._unsafe: list[tuple[Any, list[Any]]] = []  # reads that were given up, and the blocks that they may write

    @classmethod
    def if_possible(cls, scheduler: Any) -> "SplitSteps | None":
        """A GPU's runner keeps a request's position on the device, and its steps overlap."""
        config = scheduler.vllm_config
        is_plain = not (
            config.speculative_config or config.scheduler_config.async_scheduling or scheduler.use_v2_model_runner
        )
        has_one_rank = has_kv_transfer_group()  # several would each have a connector, in a process of its own
        if not (current_platform.is_cpu() and has_one_rank and is_plain):
            return None
        connector = nixl_and_tiers(get_kv_transfer_group())[0]
        can_split = scheduler.can_pin and scheduler.can_chunk and LayerLink.fits(connector.connector_worker)
        return cls(scheduler, connector) if can_split else None

    def join(self, request: Request, split: Split) -> None:
        member = SplitMember(split, self._link, self._scheduler.block_size)
        if self._member and not self._member.has_left:
            member.leave()
        else:
            self._request, self._member = request, member

    def is_member(self, request: Request) -> bool:
        return request is self._request and self._member is not None and not self._member.has_left

    def next_round(self, runnable: Collection[Request], *, has_other_work: bool) -> dict[Request, int] | None:
        """The request with its tokens, nothing while it waits for the others, or None if there is no split."""
        request, member = self._request, self._member
        if member is None:
            return None
        if not member.has_left:
            known = request.num_computed_tokens or self._scheduler.kv_cache_manager.get_computed_blocks(request)[1]
            is_alone = not has_other_work and all(each is request for each in runnable)
            if request.is_finished() or not is_alone or known != member.round_tokens.start:
                member.leave()
            elif member.may_begin(is_ready=request in runnable):
                self._is_in_round = True
                return {request: len(member.round_tokens)}
        if member.has_left:
            self._request = self._member = None
            return None
        return {}

    @contextlib.contextmanager
    def hidden_from_tiers(self, output: Any) -> Iterator[None]:
        """They would store the round's blocks before it is known to be whole. They find them at the next step."""
        tokens = output.num_scheduled_tokens
        if self._is_in_round:
            output.num_scheduled_tokens = dict.fromkeys(tokens, 0)
        yield
        output.num_scheduled_tokens = tokens

    @property
    def waited_seconds(self) -> float:
        """For other engines, in the step that has just run."""
        return self._member.waited_seconds if self._member and self._is_in_round else 0.0

    def narrow(self, output: Any) -> StepWork | None:
        """This engine's part, if the step is a round."""
        request, member = self._request, self._member
        if not (self._is_in_round and member):
            return None
        whole, own = member.round_tokens, member.own_tokens
        if output.num_scheduled_tokens != {request.request_id: len(whole)} or request.num_computed_tokens != whole.stop:
            self._is_in_round = False  # vLLM had no room for it, so it is an ordinary step
            member.leave()
            return None
        output.num_scheduled_tokens[request.request_id] = output.total_num_scheduled_tokens = len(own)
        for new in output.scheduled_new_reqs:
            new.num_computed_tokens = own.start
        output.scheduled_cached_reqs.num_computed_tokens = [own.start] * len(output.scheduled_cached_reqs.req_ids)
        member.begin(self._scheduler.kv_cache_manager.get_block_ids(request.request_id)[0])
        self._connector.before_attention = member.before_attention
        work = StepWork()
        work.add(len(own), own.start, decoding=False)
        return work

    @contextlib.contextmanager
    def ending(self, output: Any) -> Iterator[None]:
        """Around vLLM's end of a step. A broken round is undone, and its request resumes from the rounds before."""
        scheduler, request, member = self._scheduler, self._request, self._member
        if not (self._is_in_round and member):
            yield
            return
        self._is_in_round, self._connector.before_attention = False, None
        whole, own = member.round_tokens, member.own_tokens
        output.num_scheduled_tokens[request.request_id] = output.total_num_scheduled_tokens = len(whole)
        if member.end():
            request.baton.helped_tokens += len(whole) - len(own)
            yield
            return
        cache = scheduler.kv_cache_manager
        blocks = list(cache.get_blocks(request.request_id).blocks[0][whole.start // scheduler.block_size :])
        cache.evict_blocks({block.block_id for block in blocks})
        if member.unfinished_read is not None:
            cache.block_pool.touch(blocks)
            self._unsafe.append((member.unfinished_read, blocks))
        yield
        scheduler.running.remove(request)
        scheduler._preempt_request(request, time.monotonic())
        request.baton.reported_preemptions += 1  # it has not lost its room to others

    def free_safe_blocks(self) -> None:
        for read, blocks in list(self._unsafe):
            if self._link.outcome(read) is not None:
                self._unsafe = [each for each in self._unsafe if each[0] is not read]
                self._scheduler.kv_cache_manager.block_pool.free_blocks(blocks)
