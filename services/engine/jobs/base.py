"""What the loop needs of an engine's jobs, whether its model generates or pools."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from vllm.v1.engine import EngineCoreOutput

from baton.engine.core import BatonCore
from baton.engine.vllm_metrics import VllmMetrics
from baton.v1.engine_pb2 import Call, EngineCommand, EngineEvent, Submit
from baton.v1.types_pb2 import Failure, FailureCode


class Jobs(ABC):
    """Whatever happens to a job is written to `event`, which the loop sends and replaces."""

    def __init__(self, core: BatonCore, metrics: VllmMetrics) -> None:
        self.event = EngineEvent()
        self._core = core
        self._scheduler = core.scheduler
        self._metrics = metrics

    @abstractmethod
    def start(self, submit: Submit, adapter_revision: str) -> None: ...

    @abstractmethod
    def stop(self, job_id: str, choice: int | None = None) -> None: ...

    @abstractmethod
    def end_step(self, outputs: Sequence[EngineCoreOutput], began: float) -> None: ...

    @abstractmethod
    def write_state(self) -> None:
        """Adds the progress of prefills and the state of the cache to `event`."""

    def obey(self, command: EngineCommand) -> None:  # noqa: B027
        """Releases a pin or renews a lease. A pooling model has neither."""

    def call(self, call: Call) -> bytes | None:
        """Pins a prefix or connects to a peer. Returns None if the answer comes later."""
        return b""

    def fail(self, job_id: str, code: FailureCode.ValueType, message: str) -> None:
        self.stop(job_id)
        self.event.outputs.add(job_id=job_id, failure=Failure(code=code, message=message))
