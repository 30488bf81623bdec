"""The loop of an engine that generates."""

from collections.abc import Sequence

from vllm.v1.engine.core import EngineCore
from vllm.v1.request import RequestStatus

from baton.common.engine_channel import Channel
from baton.common.settings import WorkerSettings
from baton.engine.base_loop import HEARTBEAT_SECONDS, Loop
from baton.engine.description import describe
from baton.engine.jobs.grammars import use_every_backend
from baton.engine.jobs.jobs import EngineJobs
from baton.engine.vllm_metrics import VllmMetrics
from baton.scheduling.deadlines import default_gap_target
from baton.v1.engine_pb2 import Call, EngineCommand, EngineEvent
from baton.v1.types_pb2 import EngineStats

# With nothing to compute, steps only poll NIXL: often for a read of ours, seldom for a reader's notice.
_READING_POLL_SECONDS = 0.001
_HOLDING_POLL_SECONDS = 0.02


class EngineLoop(Loop[EngineJobs]):
    def __init__(self, core: EngineCore, settings: WorkerSettings, channel: Channel, flags: Sequence[str] = ()) -> None:
        metrics = VllmMetrics(core)
        super().__init__(core, channel, metrics, EngineJobs(core, metrics, settings.lease_seconds))
        use_every_backend(core.structured_output_manager)
        self._has_computed = False
        self._jobs.event.info.CopyFrom(describe(core, flags))
        if tiers := self._scheduler.tiers:
            tiers.open(self._jobs.event.info.fingerprint.SerializeToString(deterministic=True))
        self._dynamic = self._jobs.event.info.kv_dynamic
        self._refit_if_due()
        # From calibration, since a target that followed later steps would loosen just when the worker is loaded.
        self._scheduler.gap_target = settings.gap_target or default_gap_target(self._scheduler.fit.model)

    def step(self) -> None:
        self._jobs.answer_pins()
        if self._jobs.event.results:
            self._report()  # a caller need not wait for the step as well
        steps, self._has_computed = self._core.step_fn()
        self._core.post_step(self._has_computed)
        step = steps.get(0) if steps else None
        for output in step.outputs if step else ():
            self._jobs.add_output(output)
        self._jobs.check_transfers()
        self._jobs.answer_pins()
        if not self._scheduler.has_unfinished_requests():
            self._scheduler.fit.rest()
        self._report()
        if step:
            self._metrics.record(step)
        if self._has_computed:
            self._refit_if_due()

    def idle_seconds(self) -> float:
        scheduler = self._scheduler
        # Under asynchronous scheduling even a step that only polls waits in the queue.
        in_flight = any(step.total_num_scheduled_tokens for _, step, _ in self._core.batch_queue or ())
        if self._has_computed or in_flight or scheduler.running or scheduler.finished_recving_kv_req_ids:
            return 0.0
        if scheduler.has_unfinished_requests():
            return _READING_POLL_SECONDS
        return _HOLDING_POLL_SECONDS if scheduler.has_requests() else HEARTBEAT_SECONDS

    def obey(self, command: EngineCommand) -> None:
        match command.WhichOneof("command"):
            case "release":
                self._jobs.release(command.release)
            case "renew":
                self._adapters.renew(command.renew)
                self._jobs.renew(command.renew)
            case _:
                super().obey(command)

    def _call(self, call: Call) -> bytes | None:
        if call.HasField("pin"):
            self._jobs.pin(call.call_id, call.pin)
            return None
        if call.HasField("connect"):
            self._core.collective_rpc("connect_peer", args=(call.connect,))
        return super()._call(call)

    def _report(self) -> None:
        self._jobs.note_progress()
        event, self._jobs.event = self._jobs.event, EngineEvent()
        event.stats.CopyFrom(self._stats())
        if cache_events := self._scheduler.kv_event_publisher.blocks.take():
            event.cache_events.CopyFrom(cache_events)
        if tiers := self._scheduler.tiers:
            event.stats.tiers.extend(tiers.use())
            if tier_events := tiers.take_changes():
                event.tier_events.CopyFrom(tier_events)
        self._channel.send(event.SerializeToString())

    def _stats(self) -> EngineStats:
        scheduler = self._scheduler
        layout, pool = scheduler.layout, scheduler.kv_cache_manager.block_pool
        used = layout.tokens(pool.num_gpu_blocks - 1 - pool.get_num_free_blocks())
        committed = scheduler.committed_blocks if self._dynamic else pool.num_gpu_blocks
        computed = sum(request.num_computed_tokens for request in scheduler.running) if layout.grows else 0
        running, waiting = scheduler.get_request_counts()
        return EngineStats(
            running=running,
            waiting=waiting,
            preempted=sum(request.status == RequestStatus.PREEMPTED for request in scheduler.waiting),
            kv_used_tokens=used,
            kv_committed_tokens=layout.tokens(committed - 1),
            kv_shared_tokens=max(0, computed - used),
            kv_held_tokens=layout.tokens(self._jobs.held_blocks()),
            gap_target_seconds=scheduler.gap_target,
            slowdown=round(scheduler.fit.slowdown, 1),  # rounded, so that an idle worker's reports stay the same
            noise=scheduler.fit.noise,
        )
