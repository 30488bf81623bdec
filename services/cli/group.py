"""Runs a node's data-parallel ranks in one process. Each is a worker of its own, with its own ports and engine."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from baton.common.errors import StartError
from baton.common.logs import service_name
from baton.common.settings import Role, WorkerSettings
from baton.common.tasks import wait_at_most
from baton.context.service import ContextService
from baton.generation.service import GenerationService
from baton.worker.engine import Engine
from baton.worker.host import EngineFailed
from baton.worker.rpc.rank_service import RankService
from baton.worker.server import Worker

logger = logging.getLogger(__name__)

_RESTART_SECONDS = 0.5


class LocalRanks:
    def __init__(
        self, role: Role, ranks: Sequence[WorkerSettings], new_engine: Callable[[WorkerSettings], Engine]
    ) -> None:
        self.workers: dict[WorkerSettings, Worker] = {}
        self._role = role
        self._ranks = ranks
        self._new_engine = new_engine
        self._stopping = asyncio.Event()

    def drain(self) -> None:
        self._stopping.set()
        for worker in self.workers.values():
            worker.host.drain()

    async def serve(self) -> None:
        """Returns once all have drained. Raises StartError or EngineFailed."""
        lives = [asyncio.create_task(self._keep_running(rank)) for rank in self._ranks]
        try:
            await asyncio.gather(*lives)
        except StartError as error:
            # The first rank to fail has the cause. The others fail for lack of it, and may be quicker to end.
            failures = filter(None, (worker.host.failed_start for worker in self.workers.values()))
            raise StartError(min(failures, default=(0, str(error)))[1]) from None
        finally:
            for life in lives:
                life.cancel()
            await asyncio.gather(*lives, return_exceptions=True)

    async def _keep_running(self, rank: WorkerSettings) -> None:
        """Ranks that step together end together. A dense model's rank starts again alone, and the others serve on."""
        service_name.set(rank.id)
        while not self._stopping.is_set():
            worker = self.workers[rank] = Worker(self._role, rank, lambda: self._new_engine(rank))
            try:
                await worker.serve([ContextService(worker), GenerationService(worker), RankService(worker.host)])
            except EngineFailed as error:
                if worker.host.other_ranks:
                    raise EngineFailed(f"{rank.id} has failed: {error}") from None
                logger.error("Starting again, as %s", error)
            if worker.host.other_ranks:
                return
            await wait_at_most(self._stopping, _RESTART_SECONDS)
