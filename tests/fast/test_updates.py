"""`baton update` against the control socket of a `baton up` whose services are scripted, on made-up GPUs."""

import asyncio
import contextlib
import json
import os
from unittest.mock import patch

import pytest

from baton.cli import machine, replacement, update, updating
from baton.cli.checkpoint import Checkpoint
from baton.cli.control_server import ControlServer
from baton.cli.data_dir import open_data_dir
from baton.cli.layout import lay_out
from baton.cli.main import parse
from baton.cli.models import added_model
from baton.cli.releases import History, Release, Releases
from baton.common.errors import StartError
from baton.common.network import free_ports
from baton.common.updates import UpdateRequest
from baton.router.fleet import connections
from harness.scripted import MODEL, Script, expected_tokens
from tests.support.batches import batch_when, line, openai_of, results_of, submit
from tests.support.stack import completion, until

pytestmark = pytest.mark.thorough

ADMIN = {"authorization": "Bearer admin"}
NEW, BROKEN = "--seed=1", "--seed=13"


class ScriptedSupervisor:
    def __init__(self, stack):
        self.stopping = asyncio.Event()
        self.most_workers = 0
        self.may_load = {is_new: asyncio.Event() for is_new in (False, True)}
        for event in self.may_load.values():
            event.set()
        self.starts = {}
        self._stack = stack

    def has_started(self):
        return True

    def add(self, service):
        self.starts[service] = asyncio.create_task(self._start(service))
        self.most_workers = max(self.most_workers, len(self.starts))

    async def remove(self, service):
        if (start := self.starts[service]).cancel():
            await asyncio.wait([start])
        elif running := start.result():
            running.worker.host.drain()
            await running.life
        del self.starts[service]

    async def _start(self, service):
        with patch.dict(os.environ, service.environment):
            args = parse(service.command[3:])
        if BROKEN in args.vllm_args:
            service.last_exit = "the weights do not load"
            return None
        await self.may_load[NEW in args.vllm_args].wait()
        settings = {name: getattr(args, name) for name in ("port", "http_port", "kv_port", "rollout", "lineage")}
        running = await self._stack.add_worker(args.command, Script(flags=tuple(args.vllm_args)), **settings)
        if running.life.done():
            service.last_exit = repr(running.life.exception())
        return running


class Cluster:
    def __init__(self, stack, front, layout, supervisor, data):
        self.stack, self.front, self.layout, self.supervisor, self.data = stack, front, layout, supervisor, data

    async def update(self, *arguments):
        args = parse(["update", MODEL, *arguments, f"--url={self.front.router.url}"])
        return await asyncio.to_thread(update.run, args)

    async def ask(self, **fields):
        reply = await self.front.http.post("/v1/completions", json=completion(**fields))
        assert reply.is_success, reply.text
        return (await self.front.http.get(f"/v1/requests/{reply.headers['x-request-id']}")).json()["model_version"]

    @contextlib.asynccontextmanager
    async def under_load(self):
        """Yields the version of each reply. A request that fails fails the block."""
        seen, stop = [], asyncio.Event()

        async def keep_asking():
            while not stop.is_set():
                seen.append(await self.ask(max_tokens=100))

        async with asyncio.TaskGroup() as clients:
            for _ in range(2):
                clients.create_task(keep_asking())
            try:
                yield seen
            finally:
                stop.set()

    def flags(self):
        return [NEW in service.command for service in self.supervisor.starts]

    def after_a_restart(self):
        return NEW in Releases(self.data.path).history(MODEL).current.flags


@pytest.fixture
async def up(stack, tmp_path, monkeypatch):
    async def no_mistake(*_):
        pass

    monkeypatch.setattr(connections, "_FORGET_SECONDS", 0)
    monkeypatch.setattr(replacement, "check_with_vllm", no_mistake)
    monkeypatch.setattr(updating, "check_weights", lambda model: None)

    async def up(gpus, workers, **router):
        monkeypatch.setattr(machine, "visible_gpus", lambda: list(map(str, range(gpus))))
        (port,), data = free_ports(1), stack.enter_context(open_data_dir(tmp_path))
        flags = f"--port={port} --context=0 --generation={workers} --max-model-len=131072"
        layout = lay_out(parse(["up", *flags.split()]), data, lambda model: Checkpoint({}, 1, is_downloaded=True))
        layout.workers.write_addresses()
        supervisor = ScriptedSupervisor(stack)
        for service in layout.workers.services.values():
            supervisor.add(service)
        await asyncio.gather(*supervisor.starts.values())
        given = layout.routers[0].environment
        settings = {name: given[f"BATON_{name.upper()}"] for name in ("lineage", "traffic_file", "probe_socket")}
        front = await stack.add_router(port=port, **settings, **router)
        await stack.enter_async_context((control := ControlServer(layout, supervisor)).listening())
        control.on_started()
        return Cluster(stack, front, layout, supervisor, data)

    return up


@pytest.mark.parametrize(("gpus", "workers"), [(3, 2), (2, 2), (1, 1)], ids=["spare", "one by one", "in place"])
async def test_no_request_fails_whatever_room_there_is(up, gpus, workers):
    cluster = await up(gpus, workers)
    before = await cluster.ask()
    async with cluster.under_load() as seen:
        assert await cluster.update(NEW) == 0
    after = await cluster.ask()
    assert before != after and set(seen) == {before, after}
    assert (cluster.flags(), cluster.supervisor.most_workers) == ([True] * workers, gpus)
    assert cluster.after_a_restart() and NEW in cluster.layout.routers[0].environment["BATON_MODEL_ARGS"]
    assert len({worker.devices[0] for worker in cluster.layout.workers.services}) == workers


async def test_requests_outwait_queue_seconds_while_the_only_worker_is_replaced(up):
    cluster = await up(1, 1, queue_seconds=0.3)
    before = await cluster.ask()
    cluster.supervisor.may_load[True].clear()
    change = asyncio.create_task(cluster.update(NEW))
    await until(lambda: cluster.front.router.pools.is_held(cluster.front.router.pool))
    waiting = asyncio.create_task(cluster.ask())
    await until(lambda: cluster.flags() == [True])
    cluster.supervisor.may_load[True].set()
    assert (await change, await waiting != before) == (0, True)


@pytest.mark.parametrize("gpus", [2, 1], ids=["spare", "in place"])
async def test_a_batch_goes_on_through_an_update(up, gpus, tmp_path_factory, monkeypatch):
    monkeypatch.setattr("baton.router.batches.feeder._MOST_LINES", 8)  # or all lines may begin on the old version
    cluster = await up(gpus, 1, file_store=str(tmp_path_factory.mktemp("files")))
    old = cluster.stack.workers[0].engine
    old.script.step_seconds = 0.2
    before = await cluster.ask(max_tokens=1)
    lines = [line(n, prompt=[2000 + n], max_tokens=5, return_token_ids=True) for n in range(200)]
    async with openai_of(cluster.front.router.url) as client:
        batch = await submit(client, lines)
        await until(lambda: old.jobs)
        change = asyncio.create_task(cluster.update(NEW))
        await until(lambda: not cluster.front.router.pools.may_serve(cluster.front.router.pool))
        old.script.step_seconds = 0.002
        outputs, errors = await results_of(client, await batch_when(client, batch))
    assert (await change, errors) == (0, {})
    bodies = [outputs[str(n)]["response"]["body"] for n in range(200)]
    assert [body["choices"][0]["token_ids"] for body in bodies] == [expected_tokens([2000 + n], 5) for n in range(200)]
    assert {body["system_fingerprint"][-8:] for body in bodies} == {before, await cluster.ask()}


@pytest.mark.parametrize("gpus", [2, 1])
async def test_a_version_that_does_not_start_changes_nothing(up, gpus):
    cluster = await up(gpus, 1)
    before = await cluster.ask()
    async with cluster.under_load() as seen:
        with pytest.raises(StartError, match="the weights do not load"):
            await cluster.update(NEW, BROKEN)
    assert {*seen, await cluster.ask()} == {before}
    assert (cluster.flags(), cluster.after_a_restart(), cluster.layout.workers.shares) == ([False], False, {})


async def test_the_admin_route_streams_its_progress_and_closing_it_changes_nothing(up):
    cluster = await up(1, 1, admin_key="admin")
    http, path, before = cluster.front.http, f"/admin/models/{MODEL}/update", await cluster.ask()
    cluster.supervisor.may_load[True].clear()
    async with http.stream("POST", path, json={"flags": [NEW]}, headers=ADMIN) as reply:
        async for text in reply.aiter_lines():
            if json.loads(text)["message"].startswith("Starting"):
                waiting = asyncio.create_task(cluster.ask())
                await until(lambda: cluster.front.router.queued)
                break
    assert await waiting == before
    await until(lambda: not cluster.layout.workers.shares)
    assert (cluster.flags(), cluster.after_a_restart()) == ([False], False)

    for body, cause in (
        ({"action": "promote"}, "no canary"),
        ({"action": "undo"}, "no earlier version"),
        ({}, "source or flags"),
        ({"flags": ["--sede=1"]}, "did you mean --seed"),
        ({"flags": ["--port=1"]}, "only vLLM's flags"),
        ({"flags": ["--middleware=a.b"]}, "only vLLM's flags"),
        ({"flags": ["--served-model-name=other"]}, "keeps the model's names"),
        ({"flags": [NEW], "canary": 101}, "100"),
        ({"sorce": "x"}, "sorce"),
    ):
        refusal = await http.post(path, json=body, headers=ADMIN)
        assert (refusal.status_code, cause in refusal.text) == (400, True), refusal.text
    assert (await http.post("/admin/models/other/update", json={}, headers=ADMIN)).status_code == 400
    assert (await http.post(path, json={"flags": [NEW]})).status_code == 403


async def test_a_cancel_does_not_keep_the_old_version_from_coming_back(up):
    cluster = await up(1, 1, admin_key="admin")
    http, path, before = cluster.front.http, f"/admin/models/{MODEL}/update", await cluster.ask()
    cluster.supervisor.may_load[False].clear()
    async with http.stream("POST", path, json={"flags": [NEW, BROKEN]}, headers=ADMIN) as reply:
        starts = 0
        async for text in reply.aiter_lines():
            if (starts := starts + json.loads(text)["message"].startswith("Starting")) == 2:
                break
    await asyncio.sleep(0.3)  # for the cancel to arrive
    cluster.supervisor.may_load[False].set()
    await until(lambda: not cluster.layout.workers.shares)
    assert (cluster.flags(), await cluster.ask()) == ([False], before)


async def test_a_flag_without_its_value_does_not_end_baton_up(up):
    cluster = await up(2, 1)
    for flag in ("--dtype", "-tp", "--gpu-memory-utilization"):
        with pytest.raises(StartError, match="the weights do not load"):
            await cluster.update(NEW, BROKEN, flag)
    assert (cluster.flags(), cluster.layout.workers.shares) == ([False], {})


async def test_a_cluster_without_keys_takes_no_update_over_http(front):
    reply = await front.http.post(f"/admin/models/{MODEL}/update", json={"source": "other"})
    assert (reply.status_code, "--admin-key" in reply.text) == (403, True)


async def test_a_canary_takes_a_worker_where_none_is_spare_and_gives_it_back(up):
    cluster = await up(2, 2)
    before = await cluster.ask()
    await cluster.update(NEW, "--canary=50%")
    assert len({await cluster.ask(user=str(user), max_tokens=1) for user in range(16)}) == 2
    with pytest.raises(StartError, match="has a canary"):
        await cluster.update("--seed=2")
    await cluster.update("--canary=100")
    assert (sorted(cluster.flags()), await cluster.ask() != before) == ([False, True], True)
    assert Releases(cluster.data.path).history(MODEL).canary_percent == 100
    await cluster.update("--undo")
    assert (cluster.flags(), await cluster.ask(), cluster.after_a_restart()) == ([False, False], before, False)


async def test_a_canary_starts_again_after_a_restart(up, tmp_path):
    with open_data_dir(tmp_path):
        Releases(tmp_path).save(MODEL, History(Release(MODEL), None, Release(MODEL, (NEW,), "new"), 30))
    cluster = await up(2, 1)
    await until(lambda: cluster.front.router.pools.traffic.shares == {MODEL: {"": 70, "new": 30}})
    await cluster.update("--promote")
    assert (cluster.flags(), cluster.after_a_restart()) == ([True], True)


async def test_a_canary_is_refused_where_only_one_worker_fits(up):
    cluster = await up(1, 1)
    with pytest.raises(StartError, match="needs room for a second worker"):
        await cluster.update(NEW, "--canary=10")
    assert (cluster.flags(), cluster.layout.workers.shares) == ([False], {})


def test_an_update_keeps_the_served_name_and_drops_the_old_revision(tmp_path):
    with open_data_dir(tmp_path) as data:
        release = Release("a/old").successor(None, ["--revision=mid", "--seed=1"]).successor("b/new", [])
        (tmp_path / "updates.json").write_text(
            json.dumps({"version": 1, "models": {"a/old": {"current": {"source": "b/new", "flags": release.flags}}}})
        )
        args = parse(["up", "a/old", "--revision", "abc", "--dtype=half", f"--port={free_ports(1)[0]}"])
        model = lay_out(args, data, lambda model: Checkpoint({}, 1, is_downloaded=True)).workers.first_model
    assert (model.name, model.flags) == ("b/new", ("--dtype=half", "--served-model-name=a/old", "--seed=1"))


def test_the_log_of_a_restart_has_the_updates_flags_without_the_token(tmp_path, caplog):
    release = Release("a/old").successor("b/new", ["--hf-token", "hf_secret", "--seed=1"])
    Releases(tmp_path).save("a/old", History(release))
    with caplog.at_level("INFO", "baton.cli.releases"):
        model = Releases(tmp_path).take(added_model("a/old"))
    assert "b/new --seed=1" in caplog.text and "hf_secret" not in caplog.text
    assert model.option("--hf-token") == "hf_secret"


@pytest.mark.parametrize(
    ("arguments", "source", "flags"),
    [
        ("chat --max-model-len 64", None, ["--max-model-len", "64"]),
        ("chat b/new --max-model-len 64", "b/new", ["--max-model-len", "64"]),
        ("chat --canary 5 b/new", "b/new", []),
    ],
)
def test_a_flags_value_is_not_taken_for_the_source(arguments, source, flags):
    request = update.request_of(parse(["update", *arguments.split()]))
    assert (request.source, request.flags) == (source, flags)


def test_weights_that_were_saved_over_cannot_be_undone_however_their_folder_was_spelled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    history = History(Release(str(tmp_path / "chat"), rollout="new"), previous=Release("./chat/"))
    with pytest.raises(StartError, match="is gone"):
        updating._wanted_release(UpdateRequest("chat", "undo"), history)
