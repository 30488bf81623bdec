"""RankService: the other end of `other_ranks.py`."""

from typing import Any

import grpc

from baton.v1 import group_pb2 as pb
from baton.v1.group_pb2_grpc import RankServiceServicer, add_RankServiceServicer_to_server
from baton.worker.host import EngineHost


class RankService(RankServiceServicer):
    name = "baton.v1.RankService"

    def __init__(self, host: EngineHost) -> None:
        self._host = host

    def add_to(self, server: grpc.aio.Server) -> None:
        add_RankServiceServicer_to_server(self, server)

    async def Tell(self, request: pb.TellRequest, context: grpc.aio.ServicerContext[Any, Any]) -> pb.TellResponse:
        host = self._host
        if host.info is None or host.info.lock_step_id != request.lock_step_id:
            return pb.TellResponse()
        match request.intent:
            case pb.INTENT_SLEEP:
                host.sleep()
            case pb.INTENT_WAKE:
                host.wake()
            case pb.INTENT_DRAIN if not host.draining.is_set():
                host.drain()
        return pb.TellResponse(
            needs_engines=not host.is_idle,
            idle_seconds=host.idle_seconds,
            has_slow_work=request.intent == pb.INTENT_EXPLAIN and host.has_slow_work(),
        )
