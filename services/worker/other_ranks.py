"""What a data-parallel rank's worker tells and asks the others, if their engines run every step together."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

import grpc

from baton.common.rpc import worker_channel, worker_metadata
from baton.common.tls import Certificates
from baton.v1 import group_pb2 as pb
from baton.v1.group_pb2_grpc import RankServiceStub

_ANSWER_SECONDS = 1.0


class OtherRanks:
    """A worker that steps alone has none, and each question gets the answer that lets it go on."""

    def __init__(self, token: str | None, tls: Certificates | None) -> None:
        self._metadata = worker_metadata(token)
        self._tls = tls
        self._lock_step_id = ""
        self._addresses: Sequence[str] = ()
        self._busy_at = 0.0

    def __bool__(self) -> bool:
        return bool(self._addresses)

    def meet(self, lock_step_id: str, addresses: Sequence[str]) -> None:
        self._lock_step_id, self._addresses = lock_step_id, list(addresses)

    async def have_been_idle(self, seconds: float) -> bool:
        """It asks them only when the answer may have changed."""
        if time.monotonic() - self._busy_at > seconds:
            answers = await self.tell(pb.INTENT_UNSPECIFIED)
            self._busy_at = max((time.monotonic() - each.idle_seconds for each in answers), default=0.0)
        return not self or time.monotonic() - self._busy_at > seconds

    async def have_slow_work(self) -> bool:
        return any(each.has_slow_work for each in await self.tell(pb.INTENT_EXPLAIN))

    async def need_engines(self, intent: pb.Intent.ValueType) -> bool:
        """Has them sleep or drain too. Until they are done, their steps need this rank's engine."""
        return any(each.needs_engines for each in await self.tell(intent))

    async def tell(self, intent: pb.Intent.ValueType) -> list[pb.TellResponse]:
        """A rank that does not answer is left out. If it has gone, every engine of the group ends by itself."""
        request = pb.TellRequest(lock_step_id=self._lock_step_id, intent=intent)
        answers = await asyncio.gather(*(self._tell(address, request) for address in self._addresses))
        return [each for each in answers if each]

    async def _tell(self, address: str, request: pb.TellRequest) -> pb.TellResponse | None:
        with contextlib.suppress(grpc.aio.AioRpcError):
            async with worker_channel(address, self._tls) as channel:  # calls are rare
                stub = RankServiceStub(channel)
                answer: pb.TellResponse = await stub.Tell(request, timeout=_ANSWER_SECONDS, metadata=self._metadata)
                return answer
        return None
