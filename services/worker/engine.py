"""What a worker knows of its engine."""

from typing import Protocol

from baton.v1.engine_pb2 import EngineCommand, EngineEvent


class Engine(Protocol):
    """One run of an engine. Its events first name loading phases, and the next holds `info` or `start_error`."""

    async def start(self) -> None: ...

    def send(self, command: EngineCommand) -> None:
        """Never blocks. Commands take effect in order, before the next step."""

    async def receive(self) -> EngineEvent | None:
        """Returns None once the engine has died."""

    def has_compiled(self) -> bool:
        """Whether it has run a compiler since this was last asked, as a kernel's first use on a GPU may."""

    async def stop(self) -> None: ...
