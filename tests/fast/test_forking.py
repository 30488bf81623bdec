"""Processes that are forked from a server, which here has imported nothing."""

import asyncio
import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
from unittest.mock import Mock, patch

import psutil
import pytest

from baton.cli.router import import_environment
from baton.common import fork_proxy, forking
from baton.common.fork_proxy import SERVER_VARIABLE, server_address
from baton.common.forking import ForkServer, fork_environment, forked_command, forked_process
from baton.common.settings import RouterSettings, WorkerSettings
from baton.v1.engine_pb2 import EngineCommand
from baton.worker import engine_process
from baton.worker.engine_process import engine_environment
from harness.programs import ENVIRONMENT
from tests.support.stack import until

pytestmark = pytest.mark.thorough

SERVER = """
import os, sys
from baton.engine.fork_server import serve
sys.server_pid = os.getpid()
serve(lambda: os.environ.get("BATON_KIND_OF_GPU"))
"""
PROGRAM = """
import json, os, signal, subprocess, sys
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
signal.signal(signal.SIGALRM, lambda *_: None)  # ends a read that began just after a signal had come
signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
rank = subprocess.Popen(["sleep", "60"], stdout=subprocess.DEVNULL)
facts = {"server": getattr(sys, "server_pid", None), "pid": os.getpid(), "rank": rank.pid, "arguments": sys.argv[1:]}
facts |= {"folder": os.getcwd(), "variables": dict(os.environ)}
try:
    print(json.dumps(facts), flush=True)
    for line in sys.stdin:
        print(line, end="", flush=True)
finally:
    signal.setitimer(signal.ITIMER_REAL, 0)
    rank.kill()
"""
ENGINE = """
import socket, subprocess, sys
from baton.common.engine_channel import Channel
from baton.v1.engine_pb2 import EngineEvent
channel = Channel(socket.socket(fileno=0))
channel.receive()
channel.send(EngineEvent(info={"incarnation": "a"}).SerializeToString())
channel.receive()
sum(range(10**7))
channel.send(b"")
channel.receive()
subprocess.run([sys.executable, "-c", "while True: pass"])
"""


@pytest.fixture
def environment(tmp_path, monkeypatch):
    for name, text in (("server", SERVER), ("program", PROGRAM), ("engine", ENGINE)):
        (tmp_path / f"{name}.py").write_text(text)
    monkeypatch.setattr(forking, "_SERVER_MODULE", "server")
    own = {SERVER_VARIABLE: secrets.token_hex(), "PYTHONPATH": str(tmp_path), "BATON_OF_SERVER": "1"}
    return fork_environment("info", ENVIRONMENT | own)


@pytest.fixture
def server(environment):
    with contextlib.closing(ForkServer(environment)) as server:
        server.ensure_running()
        yield server


@pytest.fixture
def start(environment):
    with contextlib.ExitStack() as stack:

        def start(*arguments, env=environment, **options):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            proxy = subprocess.Popen(forked_command("program", *arguments), env=env, **pipes, **options)
            return stack.enter_context(proxy), json.loads(proxy.stdout.readline())

        yield start


def has_ended(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_a_fork_has_its_clients_arguments_folder_and_variables(server, start, environment, tmp_path):
    own = {name: value for name, value in environment.items() if name != "BATON_OF_SERVER"}
    arguments = ["two words", os.fsdecode(b"caf\xe9")]
    proxy, facts = start(*arguments, env=own | {"CUDA_VISIBLE_DEVICES": "3"}, cwd=tmp_path)
    assert facts["server"]
    assert forked_process(proxy.pid).pid == facts["pid"] != proxy.pid
    assert " ".join(psutil.Process(facts["pid"]).cmdline()).startswith("program two words")
    assert (facts["arguments"], facts["folder"]) == (arguments, str(tmp_path))
    assert facts["variables"]["CUDA_VISIBLE_DEVICES"] == "3"
    assert not facts["variables"].keys() & {"BATON_OF_SERVER", SERVER_VARIABLE}


@pytest.mark.parametrize(
    "difference", [{"VLLM_BATCH_INVARIANT": "1"}, {"BATON_KIND_OF_GPU": "another"}, {SERVER_VARIABLE: ""}]
)
def test_a_client_that_the_server_does_not_suit_starts_afresh(server, start, environment, difference):
    proxy, facts = start(env=environment | difference)
    assert (facts["server"], facts["pid"]) == (None, proxy.pid)


@pytest.mark.parametrize("host", ["127.0.0.1", "::"])
@pytest.mark.parametrize("log_level", ["info", "debug"])
def test_a_router_and_any_engine_ask_for_the_server_that_baton_up_starts(host, log_level):
    worker = WorkerSettings(host=host, log_level=log_level, kv_port=1234, cpus="1")
    with patch.dict(os.environ, ENVIRONMENT, clear=True):
        clients = import_environment(RouterSettings(log_level=log_level)), engine_environment(worker, host)
        assert set(map(server_address, clients)) == {server_address(fork_environment(log_level))}


def test_engines_with_other_addresses_share_a_compile_cache():
    from vllm import envs

    keys = []
    for host, port in (("127.0.0.1", 1234), ("127.0.0.2", 5678)):
        with patch.dict(os.environ, engine_environment(WorkerSettings(host=host, port=port + 1, kv_port=port), host)):
            keys.append(envs.compile_factors())
    assert keys[0] == keys[1]


def test_a_client_starts_afresh_if_the_import_fails(environment, start, tmp_path):
    (tmp_path / "server.py").write_text("import select; select.select([0], [], []); import no_such_vllm")
    with contextlib.closing(ForkServer(environment)) as server:
        server.ensure_running()
        proxy, facts = start()
    assert facts["pid"] == proxy.pid


async def test_a_proxy_that_is_stopped_during_the_import_closes_its_output_at_once(environment, tmp_path):
    (tmp_path / "server.py").write_text(
        "import pathlib, select, time; select.select([0], [], []); time.sleep(0.1)\n"
        f"pathlib.Path({str(tmp_path)!r}, 'asked').touch(); time.sleep(60)"
    )
    with contextlib.closing(ForkServer(environment)) as server:
        server.ensure_running()
        command = forked_command("program")
        proxy = await asyncio.create_subprocess_exec(*command, env=environment, stdout=subprocess.PIPE)
        await until((tmp_path / "asked").exists)
        proxy.terminate()
        assert await asyncio.wait_for(proxy.communicate(), 5) == (b"", None)


def test_forks_draw_different_random_numbers(environment, start, tmp_path):
    (tmp_path / "server.py").write_text(f"import numpy.random, random{SERVER}")
    (tmp_path / "program.py").write_text(
        "import numpy, random, sys; print([sys.server_pid, random.random(), numpy.random.random()])"
    )
    with contextlib.closing(ForkServer(environment)) as server:
        server.ensure_running()
        assert [len(set(pair)) for pair in zip(start()[1], start()[1], strict=True)] == [1, 2, 2]


def test_a_proxy_passes_on_signals_and_the_exit_status(server, start):
    proxy, _ = start()
    proxy.terminate()
    assert proxy.wait(10) == 7


async def test_a_fork_that_crashes_leaves_no_ranks(server, start):
    proxy, facts = start()
    os.kill(facts["pid"], signal.SIGUSR1)
    assert proxy.wait(10) == -signal.SIGUSR1
    await until(lambda: has_ended(facts["rank"]))


async def test_forks_outlive_their_server_and_die_with_their_proxy_even_if_frozen(server, start):
    (first, frozen), (second, crashing) = start(), start()
    server.close()
    print("still here", file=first.stdin, flush=True)
    assert first.stdout.readline() == "still here\n"

    os.kill(frozen["pid"], signal.SIGSTOP)
    first.kill()
    await until(lambda: has_ended(frozen["pid"]) and has_ended(frozen["rank"]))
    os.killpg(crashing["pid"], signal.SIGKILL)
    assert second.wait(10) == -signal.SIGKILL

    server.ensure_running()
    assert start()[1]["server"] not in (None, frozen["server"])


def test_a_second_owner_uses_the_server_that_runs(server, start, environment):
    before = start()[1]["server"]
    with contextlib.closing(ForkServer(environment)) as second:
        second.ensure_running()
    assert start()[1]["server"] == before


def test_a_server_forks_only_for_its_own_user(environment, start, tmp_path):
    (tmp_path / "server.py").write_text(f"import os\nuser = os.getuid()\nos.getuid = lambda: user + 1{SERVER}")
    with contextlib.closing(ForkServer(environment)) as server:
        server.ensure_running()
        assert start()[1]["server"] is None


def test_a_server_does_not_fork_for_a_client_that_knows_only_its_address(server, start, environment, tmp_path):
    (tmp_path / "client.py").write_text(
        "from baton.common import fork_proxy\n"
        f"fork_proxy.server_address = lambda _: {server_address(environment)!r}\n"
        "fork_proxy.main()"
    )
    command, stranger = [sys.executable, "-m", "client", "program"], environment | {SERVER_VARIABLE: "another"}
    printed = subprocess.check_output(command, env=stranger, stdin=subprocess.DEVNULL, timeout=20)
    assert json.loads(printed)["server"] is None
    assert start()[1]["server"]


def test_a_client_tells_another_users_server_nothing(environment, monkeypatch):
    monkeypatch.setattr(fork_proxy, "is_own_user", lambda _: False)
    connection = Mock()
    assert fork_proxy._fork(connection, server_address(environment), "secret", ["program"]) is None
    connection.sendmsg.assert_not_called()


async def test_only_a_program_that_the_engine_starts_counts_as_a_compiler(server, environment, monkeypatch):
    monkeypatch.setattr(engine_process, "forked_command", lambda *_: forked_command("engine"))
    monkeypatch.setattr(engine_process, "engine_environment", lambda *_: environment)
    engine = engine_process.EngineProcess(WorkerSettings(), "127.0.0.1", server)
    await engine.start()
    try:
        while (await engine.receive()).phase:
            pass
        engine.send(EngineCommand())
        await engine.receive()
        assert not engine.has_compiled()
        engine.send(EngineCommand())
        await until(engine.has_compiled)
    finally:
        await engine.stop()
