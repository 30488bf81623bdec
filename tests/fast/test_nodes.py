"""A worker on several nodes starts, sleeps, drains and fails as one. Its engines are scripted."""

import asyncio
import contextlib

import httpx
import pytest

from baton.common.errors import StartError
from baton.common.network import free_ports
from baton.common.nodes import NodeLayout, require_reachable
from baton.common.ranks import local_ranks
from baton.common.settings import WorkerSettings
from baton.v1.engine_pb2 import EngineEvent
from baton.worker.host import EngineFailed
from baton.worker.nodes.first import first_node
from baton.worker.nodes.headless import HeadlessNode
from harness.scripted import ScriptedEngine
from tests.support.stack import until

pytestmark = pytest.mark.thorough


class Ranks(ScriptedEngine):
    def __init__(self, dtype):
        super().__init__()
        self._first = [EngineEvent(phase="loading", agreed={"--model": "same", "--dtype": dtype})]

    @property
    def is_running(self):
        return not (self._is_dead or self._first)

    async def receive(self):
        return self._first.pop() if self._first else await super().receive()


class Node:
    def __init__(self, rank, count, port, dtype="float32", **settings):
        self.engines = []
        self._dtype = dtype
        self._http_port, kv_port = free_ports(2)
        layout = NodeLayout.of([f"--nnodes={count}", f"-tp={count}", f"--node-rank={rank}"])
        settings = WorkerSettings(port=port, http_port=self._http_port, kv_port=kv_port, hang_seconds=1, **settings)
        if rank:
            self.headless = HeadlessNode(settings, layout, self._new_engine)
            self.life = asyncio.create_task(self.headless.serve())
        else:
            worker, nodes = first_node("generation", settings, layout, self._new_engine)
            self.host = worker.host
            self.life = asyncio.create_task(worker.serve([nodes]))

    def _new_engine(self, master_addr):
        assert master_addr == "127.0.0.1"
        self.engines.append(Ranks(self._dtype))
        return self.engines[-1]

    @property
    def runs_ranks(self):
        return any(engine.is_running for engine in self.engines)

    async def status(self, path):
        async with httpx.AsyncClient(trust_env=False, verify=False) as client:
            return (await client.get(f"http://127.0.0.1:{self._http_port}{path}")).status_code

    async def ends_with(self, why, kind=EngineFailed):
        with pytest.raises(kind, match=why):
            await asyncio.wait_for(self.life, 20)
        assert not self.runs_ranks


@pytest.fixture
async def start():
    nodes, (port,) = [], free_ports(1)

    def start(rank, count=2, **settings):
        nodes.append(Node(rank, count, port, **settings))
        return nodes[-1]

    yield start
    for node in nodes:
        node.life.cancel()
    await asyncio.gather(*(node.life for node in nodes), return_exceptions=True)


async def ready(first, *others):
    await until(lambda: first.host.state == "ready" and all(node.runs_ranks for node in others))
    return first, *others


async def test_no_rank_starts_until_every_node_has_joined_in_any_order(start):
    second = start(1, count=3)
    first = start(0, count=3)
    await until(lambda: first.host.loading_phase == "waiting for --node-rank 2")
    assert not (first.runs_ranks or second.runs_ranks)
    assert [await second.status(path) for path in ("/health", "/live", "/metrics")] == [503, 200, 200]
    await ready(first, second, start(2, count=3))
    await until(lambda: second.headless._order.state == "ready")
    assert await second.status("/health") == 200


@pytest.mark.parametrize("told", [0, 1])
async def test_a_drain_of_either_node_ends_both_and_keeps_the_ranks_to_the_end(start, told):
    first, second = await ready(start(0), start(1))
    first.host.held.add("a pin")
    (first.host, second.headless)[told].drain()
    await until(lambda: second.headless._order.state == "draining")
    assert first.runs_ranks and second.runs_ranks
    first.host.held.clear()
    await asyncio.wait_for(asyncio.gather(first.life, second.life), 20)
    assert not second.runs_ranks


async def test_a_node_that_still_waits_stops_when_told(start):
    second = start(1)
    second.headless.drain()
    await asyncio.wait_for(second.life, 20)


async def test_every_node_sleeps_and_wakes_and_one_that_is_lost_in_a_sleep_ends_the_worker(start):
    first, second = await ready(start(0, sleep_idle_seconds=0.5), start(1))
    await until(lambda: first.host.state == "sleeping" and not second.runs_ranks)
    first.host.wake()
    await ready(first, second)
    assert len(second.engines) == 2
    await until(lambda: first.host.state == "sleeping")
    second.life.cancel()
    await first.ends_with("node 1 has gone")


async def test_a_dead_rank_on_a_headless_node_ends_every_node(start):
    nodes = await ready(*(start(rank, count=3) for rank in range(3)))
    nodes[2].engines[0].crash()
    for node in nodes:
        await node.ends_with("node 2 has failed: one of its ranks has died")


async def test_a_dead_engine_ends_the_headless_node(start):
    first, second = await ready(start(0), start(1))
    first.engines[0].crash()
    await first.ends_with("the engine process died")
    await second.ends_with("node 0 has gone")


async def test_a_silent_node_ends_the_worker(start):
    first, second = await ready(start(0), start(1))
    second.headless._link._hang_seconds = 1000  # and so the time between its heartbeats
    second.engines[0].script.frozen = True  # its events would be news
    await first.ends_with("node 1 has been silent for 1 s")


async def test_nodes_that_differ_name_the_flag(start):
    for node in (start(0), start(1, dtype="bfloat16")):
        await node.ends_with("nodes 0 and 1 differ in --dtype$")


async def test_a_node_that_does_not_belong_is_refused_and_the_worker_serves_on(start):
    first, second = await ready(start(0, worker_token="secret"), start(1, worker_token="secret"))
    await start(1).ends_with("the worker token is missing or wrong", StartError)
    await start(1, worker_token="secret").ends_with("--node-rank 1 has joined already", StartError)
    await start(2, count=3, worker_token="secret").ends_with("not among its --nnodes 2", StartError)
    assert first.host.state == "ready" and second.runs_ranks


async def test_a_compiler_on_a_headless_node_excuses_the_engines_silence(start):
    first, second = await ready(start(0), start(1))
    second.engines[0].script.compiling = first.engines[0].script.frozen = True
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(asyncio.shield(first.life), 2.5)
    second.engines[0].script.compiling = False
    await first.ends_with(r"the engine made no progress for [3-9]")


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        ("--nnodes 2", "--nnodes 2 must divide the product of the parallel sizes, which is 1"),
        ("-n 2 -tp 2 -r 2", "--node-rank must be below --nnodes"),
        ("--node_rank=1", "--node-rank must be below --nnodes"),
        ("--nnodes 2 -pp 2 --headless", "--headless is for the nodes after the first"),
        ("--nnodes 4 -dp 2 -tp 2", "--nnodes 4 must divide --data-parallel-size 2"),
        ("--nnodes $(SIZE)", "--nnodes must be a whole number from 1"),
        ("--nnodes 2 -tp 2 --master-addr first.example", "give its address with --host"),
    ],
)
def test_a_layout_that_would_hang_is_refused(flags, why):
    with pytest.raises(StartError, match=why):
        require_reachable(NodeLayout.of(flags.split()), "127.0.0.1")


def test_the_first_node_of_a_group_does_not_wait_for_its_own_name():
    def place(rank, host):
        flags = "-dp=2", "--nnodes=2", f"--node-rank={rank}", "--master-addr=first.example"
        (worker,) = local_ranks("generation", WorkerSettings(vllm_args=flags), host, ())
        return worker.data_parallel

    first, second = place(0, "192.0.2.1"), place(1, "192.0.2.2")
    assert (first.address, second.address, first.group) == ("192.0.2.1", "first.example", second.group)


def test_variables_give_the_layout_too(monkeypatch):
    monkeypatch.setenv("BATON_NODE_RANK", "1")
    monkeypatch.setenv("BATON_HEADLESS", "true")
    assert NodeLayout.of(["--nnodes=2", "-tp", "4"]).is_headless
    assert not NodeLayout.of(["--nnodes=2", "-dp", "4"]).is_headless
