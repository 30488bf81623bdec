"""The real router core and worker services over scripted engines, on virtual time."""

import asyncio
import contextlib
import itertools
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from unittest.mock import patch

from baton.common.service_tier import ServiceTier
from baton.common.settings import RouterSettings, WorkerSettings
from baton.context.service import ContextService
from baton.frontend.interface import Prompt
from baton.generation.service import GenerationService
from baton.router.core import Router
from baton.router.request.caller import Caller
from baton.router.request.request import Call as ClientCall
from baton.router.request.request import Request
from baton.scheduling.shares import Tenant
from baton.scheduling.views import Load
from baton.v1.types_pb2 import Choice, TokenLog
from baton.worker.host import EngineFailed
from baton.worker.rpc.service import WorkerService
from baton.worker.server import Worker
from harness.scripted import Script, ScriptedEngine, block_hashes, expected_tokens
from tests.support.virtual import Channel, Endpoint, VirtualLoop


def simulate(scenario: Callable[["World"], Awaitable], seed: int = 0, **settings):
    """Runs the scenario, and fails on any exception that a task or callback has dropped."""
    network: dict[str, Endpoint] = {}
    dropped = []

    async def main():
        world = World(network, seed, settings)
        try:
            return await scenario(world)
        finally:
            await world.close()

    with (
        asyncio.Runner(loop_factory=VirtualLoop) as runner,
        patch("time.monotonic", runner.get_loop().time),
        patch("baton.router.fleet.connection.worker_channel", lambda address, tls: Channel(network, address)),
        patch("baton.worker.kv.peers.worker_channel", lambda address, tls: Channel(network, address)),
        patch("baton.common.tasks.logger.error", lambda *args, exc_info: dropped.append(exc_info)),
    ):
        runner.get_loop().set_exception_handler(lambda loop, context: dropped.append(context))
        result = runner.run(main())
    assert not dropped
    return result


class Node:
    """One life of a worker."""

    def __init__(self, network: dict[str, Endpoint], name: str, script: Script, settings: dict) -> None:
        self.name, self.script, self._network = name, script, network
        role = name.partition("-")[0]
        self.worker = Worker(role, WorkerSettings(**settings), self._new_engine)
        self.host = self.worker.host
        self.context = ContextService(self.worker)
        control = WorkerService(name, role, self.worker.settings, self.host, self.worker.peers)
        self.endpoint = network[name] = Endpoint(self.context, GenerationService(self.worker), control)
        self.life = asyncio.create_task(self._live())

    def _new_engine(self) -> ScriptedEngine:
        self.engine = ScriptedEngine(self.script)
        return self.engine

    async def _live(self) -> None:
        try:
            with contextlib.suppress(EngineFailed):
                await self.worker.engine_life.run()
            await asyncio.sleep(0.2)
        finally:
            self._vanish()
            await self.worker.tasks.close()

    def kill(self) -> None:
        self._vanish()
        self.life.cancel()

    def freeze(self, seconds: float) -> None:
        def thaw() -> None:
            self.script.frozen = False
            self.endpoint.thawed.set()

        self.script.frozen = True
        self.endpoint.thawed.clear()
        asyncio.get_running_loop().call_later(seconds, thaw)

    def _vanish(self) -> None:
        if self._network.get(self.name) is self.endpoint:
            del self._network[self.name]
        self.endpoint.cut()


@dataclass
class _Tokens:
    by_choice: list[tuple[int, int]]
    finished: bool


class _Decoder:
    """Stands in for the API layer's. `stop_after` plays a stop string, which only the router can see."""

    def __init__(self, choices: int, stop_after: int | None) -> None:
        self._lengths, self._stop_after = dict.fromkeys(range(choices), 0), stop_after

    def decode(self, output, token_ids):
        self._lengths[output.choice] += len(output.token_ids)
        stopped = self._lengths[output.choice] == self._stop_after
        if stopped or output.finish_reason:
            del self._lengths[output.choice]
        return _Tokens([(output.choice, token) for token in output.token_ids], not self._lengths), stopped

    def merge(self, earlier, later):
        earlier.by_choice += later.by_choice
        earlier.finished = later.finished


class Call:
    """One client's request."""

    def __init__(self, request: Request, prompt, max_tokens=6, n=1, stop_after=None, **log_fields) -> None:
        self.request, self.tokens = request, [[] for _ in range(n)]
        length = min(max_tokens, stop_after or max_tokens)
        self.expected = [expected_tokens(prompt, length, choice) for choice in range(n)]
        choices = [Choice(index=index) for index in range(n)]
        log = TokenLog(prompt_token_ids=prompt, choices=choices, max_tokens=max_tokens, **log_fields)
        request.spawn(
            self._read(request.start(Prompt(log, lambda block_size: block_hashes(prompt), _Decoder(n, stop_after))))
        )
        self.record = request.recorder.record

    async def _read(self, outputs) -> None:
        async for decoded in outputs:
            for choice, token in decoded.by_choice:
                self.tokens[choice].append(token)
        self.request.end(None)

    async def ended(self) -> "Call":
        await asyncio.wait_for(self.request.ended.wait(), 1000)
        return self

    async def succeeds(self) -> "Call":
        await self.ended()
        assert self.request.error is None
        assert self.tokens == self.expected
        return self

    async def fails(self, status: int) -> str:
        await self.ended()
        assert self.request.error.status == status, self.request.error
        return str(self.request.error)


class World:
    def __init__(self, network: dict[str, Endpoint], seed: int, settings: dict) -> None:
        self.nodes: dict[str, Node] = {}
        self.rng = random.Random(seed)
        self.routers: list[Router] = []
        self._network, self._settings, self._ids = network, settings, itertools.count()
        self._lives: list[Node] = []
        self.router = self.add_router()

    def add_router(self) -> Router:
        settings = RouterSettings(id=f"router-{len(self.routers)}", **self._settings)
        router = Router(settings, load_api=None)
        router.pool.queue._rng = router.pool.flex_queue._rng = self.rng
        router.connections.set_members(self.nodes)
        self.routers.append(router)
        return router

    def spawn(self, name: str, script: Script | None = None, **settings) -> Node:
        """The name begins with the role, and is also the address."""
        node = self.nodes[name] = Node(self._network, name, script or Script(), settings)
        self._lives.append(node)
        for router in self.routers:
            router.connections.set_members(self.nodes)
        return node

    async def start(self, *names: str, **script) -> list[Node]:
        nodes = [self.spawn(name, Script(**script)) for name in names]
        await asyncio.sleep(0.5)
        return nodes

    def call(self, prompt=None, caller="a", router=None, digest=None, weight=1, **options) -> Call:
        name = f"req_{next(self._ids)}"
        router, caller = router or self.router, Caller(caller, caller, Tenant(caller, weight))
        tier = options.pop("service_tier", ServiceTier.DEFAULT)
        request = router.requests.open(ClientCall(caller, name, digest or name, router.pool, service_tier=tier))
        return Call(request, prompt or self.rng.choices(range(1000, 9000), k=20), **options)

    async def until(self, condition: Callable[[], object]) -> None:
        async with asyncio.timeout(100):
            while not condition():  # noqa: ASYNC110
                await asyncio.sleep(0.001)

    async def assert_nothing_is_held(self, after_seconds: float = 0.5) -> None:
        await asyncio.sleep(after_seconds)
        for node in self.nodes.values():
            if not node.life.done():
                held = node.host.jobs.active, node.host.held, len(node.context.handles), node.engine.jobs
                assert not any((*held, node.engine.held)), (node.name, held)
        for router in self.routers:
            assert not (router.requests.live or router.pool.queue.queued or router.pool.flex_queue.queued)
            assert all(pending.has_ended for pending in router.pool.fleet.directory._pending.values())
            for worker in router.pool.fleet.workers.values():
                assert (worker.load.own, worker.load.own_flex, worker._generate.jobs) == (Load(), Load(), {})

    async def close(self) -> None:
        for router in self.routers:
            await router.close()
        for node in self._lives:
            node.kill()
        await asyncio.sleep(1)
