"""The engine's one thread: take commands, schedule and run a step, report it."""

import time
from collections.abc import Sequence

from vllm.v1.engine import EngineCoreOutputs

from baton.common.engine_channel import Channel
from baton.common.errors import one_line
from baton.common.settings import WorkerSettings
from baton.engine.core import BatonCore
from baton.engine.jobs.base import Jobs
from baton.engine.jobs.generation import GenerationJobs
from baton.engine.jobs.pooling import PoolingJobs
from baton.engine.model.adapters import EngineAdapters
from baton.engine.vllm_metrics import VllmMetrics
from baton.v1.engine_pb2 import Call, EngineCommand, EngineEvent

# How long an engine with nothing to compute waits for a command, by what else it is waiting for.
_FETCH_POLL_SECONDS = 0.001
_MIXING_POLL_SECONDS = 0.005
_CLEAN_UP_POLL_SECONDS = 0.02  # for a store to a tier, or the read of a job that was stopped
_HEARTBEAT_SECONDS = 0.5

_REFIT_SECONDS = 0.5


class EngineLoop:
    def __init__(self, core: BatonCore, settings: WorkerSettings, channel: Channel, flags: Sequence[str] = ()) -> None:
        self._core = core
        self._scheduler = core.scheduler
        self._channel = channel
        self._metrics = VllmMetrics(core)
        self._jobs: Jobs
        if core.vllm_config.model_config.runner_type == "pooling":
            self._jobs = PoolingJobs(core, self._metrics, flags)
        else:
            self._jobs = GenerationJobs(core, self._metrics, settings, flags)
        self._adapters = EngineAdapters(core, self._jobs.start, self._jobs.fail)
        self._lock_step = core.group and core.group.lock_step
        if core.group:
            core.group.is_loading = False
            self._jobs.event.other_ranks.extend(core.group.other_ranks)
        self._has_computed = False
        self._next_refit = 0.0
        self._refit_if_due()

    def run(self) -> None:
        wait = 0.0
        while not self._core.has_lost_a_rank.is_set():  # an idle engine asks its ranks nothing, and would not notice
            if self._lock_step and wait:
                self._lock_step.wait(self._channel, wait)
                wait = 0.0
            for message in self._channel.receive_all(wait):
                self.obey(EngineCommand.FromString(message))
            self._adapters.advance()
            self.step()
            wait = self.idle_seconds()
        raise RuntimeError("one of the engine's ranks has died")

    def step(self) -> None:
        if self._jobs.event.results:
            self._report()  # so that the answers to calls do not wait for the step
        group_runs = self._begin_with_group()
        began = time.monotonic()
        result = self._schedule_and_run()
        self._jobs.end_step(result.outputs if result else (), began)
        if not self._scheduler.has_unfinished_requests():
            self._scheduler.fit.rest()
            self._scheduler.step_clock.rest()
        self._report()
        if group_runs and not self._has_computed:
            self._core.execute_dummy_batch()
        # This comes after the report, so that it does not delay the tokens.
        if result:
            self._metrics.record(result)
        if self._has_computed:
            self._refit_if_due()

    def idle_seconds(self) -> float:
        """How long the next step may wait for a command."""
        scheduler = self._scheduler
        # Under asynchronous scheduling even a step that only polls waits in the queue.
        in_flight = any(step.total_num_scheduled_tokens for _, step, _ in self._core.batch_queue or ())
        is_running = any(request not in scheduler.flex.requests for request in scheduler.running)
        if self._has_computed or in_flight or is_running or scheduler.finished_recving_kv_req_ids:
            return 0.0
        if scheduler.has_unfinished_requests():
            return _FETCH_POLL_SECONDS
        if self._adapters.waiting:
            return _MIXING_POLL_SECONDS
        return _CLEAN_UP_POLL_SECONDS if scheduler.has_requests() else _HEARTBEAT_SECONDS

    def obey(self, command: EngineCommand) -> None:
        match command.WhichOneof("command"):
            case "submit":
                self._adapters.submit(command.submit)
            case "stop":
                self._adapters.waiting.pop(command.stop.job_id, None)
                self._jobs.stop(command.stop.job_id, command.stop.choice if command.stop.HasField("choice") else None)
            case "renew":
                self._adapters.renew(command.renew)
                self._jobs.obey(command)
            case "release":
                self._jobs.obey(command)
            case "call":
                try:
                    if (value := self._call(command.call)) is not None:
                        self._jobs.event.results.add(call_id=command.call.call_id, value=value)
                except Exception as error:
                    self._jobs.event.results.add(call_id=command.call.call_id, error=one_line(error))

    def _call(self, call: Call) -> bytes | None:
        """Returns None if the answer comes later."""
        match call.WhichOneof("call"):
            case "render_metrics":
                return self._metrics.render()
            case "load_adapter":
                self._adapters.load(call.load_adapter)
            case "unload_adapter":
                self._adapters.unload(call.unload_adapter)
            case "pin" | "connect":
                return self._jobs.call(call)
        return b""

    def _begin_with_group(self) -> bool:
        """Returns whether the other ranks count on this one to run the model in this step."""
        has_work = self._scheduler.has_unfinished_requests()
        if not (self._lock_step and self._lock_step.is_due(has_work=has_work)):
            return False
        group_runs, reports = self._lock_step.begin_step(self._scheduler.peers.report(), has_work=has_work)
        self._scheduler.peers.hear(reports)
        return group_runs

    def _schedule_and_run(self) -> EngineCoreOutputs | None:
        """vLLM calls the scheduler, and then the model. On a GPU the outputs are those of the step before."""
        by_client, self._has_computed = self._core.step_fn()
        self._core.post_step(self._has_computed)
        return by_client.get(0) if by_client else None

    def _report(self) -> None:
        self._jobs.write_state()
        event, self._jobs.event = self._jobs.event, EngineEvent()
        event.stats.running, event.stats.waiting = self._scheduler.get_request_counts()
        event.stats.flex_running, event.stats.flex_waiting = self._scheduler.flex.counts()
        event.stats.slowdown = round(self._scheduler.fit.slowdown, 1)  # so that an idle worker's reports stay the same
        self._channel.send(event.SerializeToString())

    def _refit_if_due(self) -> None:
        if time.monotonic() >= self._next_refit:
            fit = self._scheduler.fit
            fit.refit()
            self._jobs.event.cost.CopyFrom(fit.model_for(adapters=fit.runs_adapters).to_proto())
            self._next_refit = time.monotonic() + _REFIT_SECONDS
