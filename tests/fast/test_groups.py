"""Data-parallel ranks: their settings, their engines' exchange, and how their workers act as one."""

import asyncio
import contextlib
import hmac
import json
import queue
import random
import socket
import uuid
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from baton.cli.group import LocalRanks
from baton.common.engine_channel import Channel
from baton.common.errors import StartError
from baton.common.network import free_ports, join_address
from baton.common.ranks import local_ranks
from baton.common.settings import WorkerSettings
from baton.engine import data_parallel
from baton.engine.core import BatonCore
from baton.engine.lock_step import Group, LockStep
from baton.engine.model.loaded_weights import LoadedWeights
from baton.v1.engine_pb2 import Call, EngineEvent
from baton.vllm_forms.arguments import parse_vllm_arguments
from baton.worker.engine_process import engine_environment
from baton.worker.host import EngineFailed
from harness.scripted import Script, ScriptedEngine, expected_tokens
from tests.support.stack import PROMPT, completion, until

pytestmark = pytest.mark.thorough


def ranks_of(flags, host="10.0.0.2", cores=(), **settings):
    return local_ranks("generation", WorkerSettings(vllm_args=tuple(flags.split()), **settings), host, cores)


def test_each_rank_has_its_own_name_ports_and_cores():
    ranks = ranks_of("-dp 2", cores=list("0123"), id="g")
    found = [(each.id, each.port, each.http_port, each.kv_port, each.cpus) for each in ranks]
    assert found == [("g-dp0", 9000, 9001, 9002, "0,1"), ("g-dp1", 9003, 9004, 9005, "2,3")]
    assert len({(each.data_parallel.address, each.data_parallel.port) for each in ranks}) == 1


@pytest.mark.parametrize(
    "flags",
    [
        "-dp 4 --nnodes 2 --node-rank 1 --master-addr 10.0.0.1",
        "--data_parallel_size=4 -dpl 2 -dpr 2 -dpa 10.0.0.1",
        "-dp 4 -dpl 2 -dpr 2 -dpa 10.0.0.1 --headless",
    ],
)
def test_a_further_node_has_the_next_ranks(flags):
    places = [each.data_parallel for each in ranks_of(flags)]
    assert [(each.rank, each.local_rank) for each in places] == [(2, 0), (3, 1)]
    assert {(each.group, each.address, each.port) for each in places} == {
        ("generation-10.0.0.1-29550", "10.0.0.1", 29550)
    }


@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        ("-dp 4 -dpl 2 -dpr 3", {}, "--data-parallel-start-rank must be a whole number from 0 to 2"),
        ("-dp 4 -dpl 0", {}, "--data-parallel-size-local must be"),
        ("-dp 4 -dpl 2 -dpa 10.0.0.1", {"host": "127.0.0.1"}, "cannot reach this one"),
        ("-dp 4", {"port": 65530}, "would pass 65535"),
    ],
)
def test_impossible_ranks_are_refused(flags, settings, message):
    with pytest.raises(StartError, match=message):
        ranks_of(flags, **settings)


@pytest.mark.parametrize(
    ("flags", "parallel", "message"),
    [
        ("-dp 4", {"world_size": 2}, "4 data-parallel ranks need 8 GPUs, and have 4"),
        ("-dp 4", {"assigned_physical_gpu_ids": [0, 1]}, "need 4 GPUs, and have 2"),
        ("-dp 4 --distributed-executor-backend ray", {}, "--distributed-executor-backend ray does not work"),
        ("", {"data_parallel_size": 2}, "VLLM_DP_SIZE"),
    ],
)
def test_ranks_that_would_fail_on_gpus_are_refused_before_they_load(flags, parallel, message, monkeypatch):
    monkeypatch.setattr(data_parallel, "current_platform", Namespace(is_cpu=lambda: False, device_count=lambda: 4))
    settings = ranks_of(flags)[0] if flags else WorkerSettings()
    config = Namespace(
        parallel_config=Namespace(**{"world_size": 1, "assigned_physical_gpu_ids": None} | parallel),
        model_config=Namespace(is_moe=True, runner_type="generate"),
    )
    with pytest.raises(StartError, match=message):
        data_parallel.config_of_rank(settings, parse_vllm_arguments(settings), lambda arguments: config)


@pytest.mark.parametrize("seed", range(5))
def test_all_ranks_run_the_same_steps_whoever_gets_work(seed):
    pairs = [socket.socketpair() for _ in range(2)]
    links = [[Channel(first) for first, _ in pairs], *([Channel(other)] for _, other in pairs)]
    commands, _unused = socket.socketpair()

    def live(rank):
        lock_step, rng, steps, own_steps = LockStep(rank, links[rank]), random.Random(f"{seed} {rank}"), [], 30
        while True:
            has_work = own_steps > 0 and rng.random() < 0.3
            own_steps -= has_work
            if lock_step.is_due(has_work=has_work):
                runs, others = lock_step.begin_step((rank, has_work, own_steps), has_work=has_work)
                reports = sorted([*others, [rank, has_work, own_steps]])
                assert runs == any(works for _, works, _ in reports)
                steps.append(reports)
                if not any(left for _, _, left in reports):
                    return steps
            lock_step.wait(Channel(commands), rng.random() / 1000)

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(live, range(3), timeout=20)
    assert others == [first, first]
    assert sum(works for reports in first for _, works, _ in reports) == 90


def test_ranks_that_hold_different_experts_name_the_same_weights():
    def weights(rank, end):
        core = BatonCore.__new__(BatonCore)
        core.group = Namespace(lock_step=LockStep(rank, [Channel(end)]))
        core.collective_rpc = lambda method: [LoadedWeights(tensors=f"experts {rank}")]
        return [each.tensors for each in core._loaded_weights()]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(weights, range(2), socket.socketpair(), timeout=10)) == [["experts 0", "experts 1"]] * 2


@pytest.mark.parametrize(("host", "interface"), [("127.0.0.1", "lo"), ("10.0.0.2", None)])
def test_nccl_listens_on_loopback_if_its_worker_does(host, interface):
    assert engine_environment(WorkerSettings(host=host), host).get("NCCL_SOCKET_IFNAME") == interface


def test_ranks_meet_only_with_the_same_token_and_flags():
    first, second = ranks_of("-dp 2", worker_token="ours")
    with ThreadPoolExecutor() as pool:
        leading = pool.submit(Group, first, {"--dtype": "a", "--model": "m"}, lambda event: None)
        with pytest.raises(StartError, match="another --worker-token"):
            Group(replace(second, worker_token="theirs"), {}, lambda event: None)
        with pytest.raises(StartError, match=r"ranks 0 and 1 differ in --dtype$"):
            Group(second, {"--dtype": "b", "--model": "m"}, lambda event: None)
        assert "differ in --dtype" in str(leading.exception(10))


def test_a_rank_is_taken_once_and_is_free_again_when_its_holder_has_gone():
    port, phases = free_ports(1)[0], queue.Queue()
    first, second, _ = ranks_of(f"-dp 3 -dpp {port}", hang_seconds=60)
    proof = hmac.digest(b"", b"data-parallel rank", "sha256").hex()
    hello = json.dumps({"proof": proof, "rank": 1, "worker_address": "", "settings": {}}).encode()
    with ThreadPoolExecutor() as pool:
        leading = pool.submit(Group, first, {}, lambda event: phases.put(event.phase))
        assert phases.get(timeout=10).endswith("rank 1, 2")
        with socket.create_connection(("127.0.0.1", port), 10) as stranger, contextlib.suppress(ConnectionResetError):
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
            assert stranger.recv(1) == b""  # at once, though these bytes read as a length of 500 MB
        with socket.create_connection(("127.0.0.1", port), 10) as holder:
            Channel(holder).send(hello)
            with pytest.raises(StartError, match="rank 1 has joined already"):
                Group(second, {}, lambda event: None)
        with pytest.raises(StartError, match="ranks 0 and 1 differ"):
            Group(second, {"--dtype": "b"}, lambda event: None)
        assert leading.exception(10)


class ScriptedGroup:
    """Two nodes with a rank each. As with real engines, a run of them ends with the first that ends."""

    def __init__(self, shared, in_lock_step=True, **settings):
        first = WorkerSettings(id="g", vllm_args=("-dp=2",), **shared | settings)
        self.ranks = [
            replace(each, **dict(zip(("port", "http_port", "kv_port"), free_ports(3), strict=True)))
            for each in local_ranks("generation", first, "127.0.0.1", ())
        ]
        self.scripts = [Script(step_seconds=0.01) for _ in self.ranks]
        self.runs: list[tuple[str, dict]] = []
        self._in_lock_step = in_lock_step

    def start(self):
        self.nodes = [LocalRanks("generation", [rank], self._new_engine) for rank in self.ranks]
        self.lives = [asyncio.create_task(node.serve()) for node in self.nodes]

    @property
    def hosts(self):
        return [worker.host for node in self.nodes for worker in node.workers.values()]

    def are(self, state):
        return [host.state for host in self.hosts] == [state] * 2

    def _new_engine(self, settings):
        rank = settings.data_parallel.rank
        if not self.runs or rank in self.runs[-1][1]:
            self.runs.append((uuid.uuid4().hex, {}))
        run, engines = self.runs[-1]
        engine = engines[rank] = ScriptedEngine(self.scripts[rank])

        async def start():
            await ScriptedEngine.start(engine)
            engine._event.info.lock_step_id = run
            engine._event.other_ranks.append(join_address("127.0.0.1", self.ranks[1 - rank].port))

        if self._in_lock_step:
            engine.start = start
            engine.crash = lambda: [ScriptedEngine.crash(each) for each in engines.values()]
        return engine


@pytest.fixture
async def start_group(stack):
    groups = []

    async def start(**settings):
        groups.append(group := ScriptedGroup(stack._shared, **settings))
        group.start()
        await until(lambda: group.are("ready"))
        return group

    yield start
    for life in (lives := [life for group in groups for life in group.lives]):
        life.cancel()
    await asyncio.gather(*lives, return_exceptions=True)


async def tokens_of(front, count):
    return (await front.http.post("/v1/completions", json=completion(count))).json()["choices"][0]["token_ids"]


async def test_a_group_sleeps_when_its_last_rank_is_idle_and_wakes_with_its_first(stack, start_group):
    group = await start_group(sleep_idle_seconds=0.4)
    front = await stack.add_router()
    assert len(await tokens_of(front, 1)) == 1
    await until(lambda: group.are("ready"))
    runs = len(group.runs)
    assert len(await tokens_of(front, 120)) == 120
    assert (len(group.runs), group.are("ready")) == (runs, True)
    await until(lambda: group.are("sleeping") and all(each._is_dead for each in group.runs[-1][1].values()))
    group.hosts[1].wake()
    await until(lambda: group.are("ready"))
    assert not any(life.done() for life in group.lives)


async def test_requests_that_have_waited_for_a_group_are_spread_over_its_ranks(stack, start_group):
    front = await stack.add_router(wait=False, min_workers=1)
    group = await start_group(sleep_idle_seconds=0.5)
    await until(lambda: len(front.router.pool.fleet.resting) == 2)
    group.scripts[1].frozen = True  # so that it is ready later
    asyncio.get_running_loop().call_later(0.4, setattr, group.scripts[1], "frozen", False)
    await asyncio.gather(*(tokens_of(front, 30) for _ in range(6)))
    assert [engine.submitted for engine in group.runs[-1][1].values()] == [3, 3]


async def test_an_idle_rank_that_drains_keeps_its_engine_for_the_other_ranks_stream(stack, start_group):
    group = await start_group(drain_seconds=60)
    front = await stack.add_router(min_workers=2)
    answer = asyncio.create_task(tokens_of(front, 130))
    await until(lambda: any(job.output_tokens for host in group.hosts for job in host.jobs.active.values()))
    idle = [host.is_idle for host in group.hosts].index(True)
    group.hosts[idle]._announce = lambda: None  # so that the router hears of the drain from the busy rank first
    group.nodes[idle].drain()
    assert await answer == expected_tokens(PROMPT, 130)
    await asyncio.wait_for(asyncio.gather(*group.lives), 30)


async def test_silence_is_no_hang_while_another_rank_loads_an_adapter_or_compiles(start_group):
    group = await start_group(hang_seconds=1)
    for script in group.scripts:
        script.frozen = True
    loading = asyncio.create_task(group.hosts[0].call(Call(load_adapter={}), 60))
    await asyncio.sleep(2)
    group.scripts[0].frozen = False
    await loading
    group.scripts[0].compiling = True
    await asyncio.sleep(2.5)
    assert group.are("ready")
    group.scripts[0].compiling = False
    for life in group.lives:
        with pytest.raises(EngineFailed):
            await asyncio.wait_for(life, 10)


async def test_the_death_of_a_group_is_one_crash_however_many_of_its_ranks_a_request_meets(stack, start_group):
    group = await start_group()
    front = await stack.add_router(min_workers=2)
    for script in group.scripts:
        script.ignored_prompts = (PROMPT[0],)
    answer, engines = asyncio.create_task(tokens_of(front, 5)), list(group.runs[0][1].values())
    while engines:  # each learns of the death only once the request has reached it
        await until(lambda: any(engine.jobs for engine in engines))
        engines.remove(engine := next(engine for engine in engines if engine.jobs))
        engine.crash = lambda: None
        ScriptedEngine.crash(engine)
    await stack.add_worker("generation")
    assert await answer == expected_tokens(PROMPT, 5)


async def test_a_dense_models_rank_restarts_alone(start_group):
    group = await start_group(in_lock_step=False)
    first, second = group.hosts
    group.runs[0][1][0].crash()
    await until(lambda: group.are("ready") and group.hosts[0] is not first)
    assert group.hosts[1] is second


async def test_a_rank_that_misses_the_call_to_wake_is_called_again(start_group, monkeypatch):
    monkeypatch.setattr("baton.worker.engine_life._PROGRESS_SECONDS", 0.1)
    group = await start_group(sleep_idle_seconds=0.4)
    await until(lambda: group.are("sleeping") and all(each._is_dead for each in group.runs[-1][1].values()))
    first, second = group.hosts
    group.scripts[0].frozen = True  # as a real engine waits for the other ranks
    second.wake = lambda: delattr(second, "wake")
    first.wake()
    await until(lambda: second.state == "ready")


async def test_a_failed_start_names_the_first_ranks_cause_and_not_the_next_ranks_loss_of_it(stack):
    has_failed = asyncio.Event()

    class Culprit(ScriptedEngine):
        async def receive(self):
            has_failed.set()
            return EngineEvent(start_error="out of memory")

        async def stop(self):
            await asyncio.sleep(5)

    class Bystander(ScriptedEngine):
        async def receive(self):
            await has_failed.wait()
            return EngineEvent(start_error="another rank has failed")

    ranks = ScriptedGroup(stack._shared).ranks
    with pytest.raises(StartError, match="out of memory"):
        await LocalRanks("generation", ranks, lambda rank: (Bystander, Culprit)[rank.data_parallel.rank]()).serve()
