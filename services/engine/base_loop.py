"""The engine's one thread: take commands, run a step, report it."""

import time
from abc import ABC, abstractmethod
from typing import Generic, Protocol, TypeVar

from baton.common.engine_channel import Channel
from baton.common.errors import one_line
from baton.engine.core import BatonCore
from baton.engine.model.adapters import EngineAdapters
from baton.engine.vllm_metrics import VllmMetrics
from baton.v1.engine_pb2 import Call, EngineCommand, EngineEvent, Submit
from baton.v1.types_pb2 import FailureCode

HEARTBEAT_SECONDS = 0.5
_MIXING_POLL_SECONDS = 0.005
_REFIT_SECONDS = 0.5


class Jobs(Protocol):
    """Whatever happens to a job is written to `event`, which the loop sends and replaces."""

    event: EngineEvent

    def start(self, submit: Submit, adapter_revision: str) -> None: ...

    def stop(self, job_id: str, choice: int | None = None) -> None: ...

    def fail(self, job_id: str, code: FailureCode.ValueType, message: str) -> None: ...


J = TypeVar("J", bound=Jobs)


class Loop(ABC, Generic[J]):
    def __init__(self, core: BatonCore, channel: Channel, metrics: VllmMetrics, jobs: J) -> None:
        self._core = core
        self._scheduler = core.scheduler
        self._channel = channel
        self._metrics = metrics
        self._jobs = jobs
        self._adapters = EngineAdapters(core, jobs.start, jobs.fail)
        self._next_refit = 0.0

    def run(self) -> None:
        wait = 0.0
        while not self._core.has_lost_a_rank.is_set():  # an idle engine asks its ranks nothing, and would not notice
            for message in self._channel.receive_all(wait):
                self.obey(EngineCommand.FromString(message))
            self._adapters.advance()
            self.step()
            wait = min(self.idle_seconds(), _MIXING_POLL_SECONDS if self._adapters.waiting else HEARTBEAT_SECONDS)
        raise RuntimeError("one of the engine's ranks has died")

    @abstractmethod
    def step(self) -> None: ...

    @abstractmethod
    def idle_seconds(self) -> float:
        """How long the next step may wait for a command."""

    def obey(self, command: EngineCommand) -> None:
        match command.WhichOneof("command"):
            case "submit":
                self._adapters.submit(command.submit)
            case "stop":
                self._adapters.waiting.pop(command.stop.job_id, None)
                self._jobs.stop(command.stop.job_id, command.stop.choice if command.stop.HasField("choice") else None)
            case "call":
                try:
                    if (value := self._call(command.call)) is not None:
                        self._jobs.event.results.add(call_id=command.call.call_id, value=value)
                except Exception as error:
                    self._jobs.event.results.add(call_id=command.call.call_id, error=one_line(error))

    def _call(self, call: Call) -> bytes | None:
        """None if the answer comes later."""
        match call.WhichOneof("call"):
            case "render_metrics":
                return self._metrics.render()
            case "load_adapter":
                self._adapters.load(call.load_adapter)
            case "unload_adapter":
                self._adapters.unload(call.unload_adapter)
        return b""

    def _refit_if_due(self) -> bool:
        if time.monotonic() < self._next_refit:
            return False
        self._scheduler.fit.refit()
        self._jobs.event.cost.CopyFrom(self._scheduler.fit.model.to_proto())
        self._next_refit = time.monotonic() + _REFIT_SECONDS
        return True
