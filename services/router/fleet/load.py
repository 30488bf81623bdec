"""Keeps placement's view of one worker: its reports, plus what this router has placed on it."""

import time
from collections import deque

from baton.scheduling.cache_shape import CacheShape
from baton.scheduling.cost import CostModel
from baton.scheduling.views import Load, WorkerView
from baton.v1.worker_pb2 import WatchResponse

_FAULTS_TO_SET_ASIDE = 3
_SET_ASIDE_SECONDS = 30.0


class WorkerLoad:
    def __init__(self, slot: int) -> None:
        self.view = WorkerView(slot, False, CostModel(), 1.0, CacheShape(1), 0, 0)
        self.own, self.own_flex = Load(), Load()  # what this router has reserved on the worker
        self._report = WatchResponse()
        self._transfer_faults: deque[str] = deque(maxlen=_FAULTS_TO_SET_ASIDE)  # the other end of each
        self._set_aside_until = 0.0

    def update(self, report: WatchResponse) -> None:
        view, info = self.view, report.info
        if info.incarnation != self._report.info.incarnation:
            self._transfer_faults.clear()
            self._set_aside_until = 0.0
            view.can_pin, view.lock_step_id = info.can_pin, info.lock_step_id
            view.cache = CacheShape.of(info)
            view.kv_format = None if info.no_transfers else info.fingerprint.SerializeToString(deterministic=True)
        self._report = report
        view.is_context = report.role == "context" and not info.pooling_tasks
        view.cost = CostModel.from_proto(report.cost).scaled(report.stats.slowdown or 1.0)
        view.gap_target = report.stats.gap_target_seconds or view.gap_target
        view.pace, view.noise = report.stats.pace_seconds or None, report.stats.noise
        view.kv_total_tokens, view.max_streams = info.kv_total_tokens, info.max_streams
        view.can_transfer = time.monotonic() >= self._set_aside_until
        self._sum()

    @property
    def is_crowded(self) -> bool:
        """Whether the worker's cache is so full that it will preempt a stream within a second."""
        view, stats = self.view, self._report.stats
        running, used = stats.running - stats.flex_running, stats.kv_used_tokens - stats.kv_flex_tokens
        if running < 2 or not (stats.preempted or view.kv_tokens > view.kv_total_tokens):
            return False
        ahead = view.block_size + 1 / max(view.step_seconds(), 1e-3)
        return bool(stats.preempted) or used + running * ahead > view.kv_total_tokens

    def add(self, *, streams: int = 0, kv_tokens: int = 0, prefill_tokens: int = 0, is_flex: bool = False) -> None:
        (self.own_flex if is_flex else self.own).add(streams, kv_tokens, prefill_tokens)
        self._sum()

    def clear_transfer_faults(self) -> None:
        self._transfer_faults.clear()

    def forgive_faults_with(self, dead_partner: str) -> None:
        if dead_partner in self._transfer_faults:
            self._transfer_faults.clear()
            self._set_aside_until, self.view.can_transfer = 0.0, True

    def count_transfer_fault(self, partner: str) -> bool:
        """Returns whether this fault excludes the worker from transfers for a while. It still serves whole requests."""
        self._transfer_faults.append(partner)
        if len(self._transfer_faults) < _FAULTS_TO_SET_ASIDE or not self.view.can_transfer:
            return False
        self._set_aside_until = time.monotonic() + _SET_ASIDE_SECONDS
        self.view.can_transfer = False
        return True

    def _sum(self) -> None:
        view, own, report = self.view, self.own, self._report
        others = report.other_load
        view.streams = own.streams + others.streams
        reserved = own.kv_tokens + others.kv_tokens + report.grown_tokens - report.stats.kv_shared_tokens
        used = report.stats.kv_used_tokens - report.stats.kv_flex_tokens
        # Whatever is free belongs to the streams that have been preempted.
        view.kv_tokens = max(reserved, view.kv_total_tokens if report.stats.preempted else used)
        view.prefill_tokens = max(0, own.prefill_tokens - report.prefilled_tokens) + others.prefill_tokens
        flex, own, others = view.flex, self.own_flex, report.other_flex_load
        flex.streams = own.streams + others.streams
        flex.kv_tokens = max(own.kv_tokens + others.kv_tokens, report.stats.kv_flex_tokens)
        flex.prefill_tokens = max(0, own.prefill_tokens - report.flex_prefilled_tokens) + others.prefill_tokens
