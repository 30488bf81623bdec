"""The folder of `baton up`'s state, with a real redis-server in it."""

import asyncio
import contextlib
import os
import random
import stat
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import redis

from baton.cli import data_dir
from baton.cli.data_dir import data_dir_path, open_data_dir
from baton.cli.main import parse
from baton.cli.private_redis import private_redis
from baton.cli.supervisor import Supervisor
from baton.common.errors import StartError
from baton.common.network import free_ports
from tests.support.stack import until

pytestmark = pytest.mark.thorough


@contextlib.asynccontextmanager
async def running_redis(folder):
    """It ends by SIGKILL."""

    def answers():
        if running.done():
            running.result()
        with contextlib.suppress(redis.ConnectionError):
            return client.ping()

    with open_data_dir(folder) as data:
        service, url = private_redis(data, free_ports(1)[0])
        supervisor = Supervisor(1, inherited=[data.children_lock])
        supervisor.add(service)
        running = asyncio.create_task(supervisor.run())
        with redis.Redis.from_url(url, retry=None) as client:
            try:
                await until(answers)
                yield client
            finally:
                running.cancel()
                await asyncio.wait([running])


def test_compile_caches_lie_in_the_folder_unless_their_variables_are_set(tmp_path):
    given = {"TRITON_HOME": "/mine", "VLLM_CACHE_ROOT": "", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    for _ in range(2):
        with patch.dict(os.environ, given, clear=True), open_data_dir(tmp_path / "data") as data:
            data.keep_compile_caches()
            root, inductor = (Path(os.environ[name]) for name in ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR"))
            assert (root.parent.parent, inductor.parent.parent) == (data.path, data.path)
            assert os.environ["TRITON_HOME"] == "/mine"
            assert (root / "modelinfos").resolve() == tmp_path / "cache/vllm/modelinfos"


def test_the_default_is_one_folder_for_each_cluster_and_port(monkeypatch):
    def default(*flags):
        return data_dir_path(parse(["up", *flags]))

    monkeypatch.setenv("HOME", "/home/ann")
    monkeypatch.setenv("XDG_STATE_HOME", "/state")
    assert default() == Path("/state/baton/baton-8000")
    assert default("--cluster=../a b", "--port=81") == Path("/state/baton/..%2Fa%20b-81")
    assert default("--data-dir=~/mine/") == Path("/home/ann/mine")
    monkeypatch.setenv("XDG_STATE_HOME", "relative")
    assert default() == Path("/home/ann/.local/state/baton/baton-8000")


async def test_only_its_owner_can_read_it_or_use_its_redis(tmp_path):
    (folder := tmp_path / 'a "quoted" näme').mkdir(0o755)
    with open_data_dir(folder) as data:
        key = data.admin_key()
    async with running_redis(folder) as client:
        client.set("a", "b")
        assert [path for path in (folder, *folder.rglob("*")) if stat.S_IMODE(path.stat().st_mode) & 0o77] == []
        assert client.config_get("bind", "maxmemory-policy") == {"bind": "127.0.0.1", "maxmemory-policy": "noeviction"}
        with pytest.raises(redis.AuthenticationError):
            redis.Redis("127.0.0.1", client.get_connection_kwargs()["port"], retry=None).get("a")
    with open_data_dir(folder) as data:
        assert data.admin_key() == key
    assert not (folder / "run").exists()


@pytest.mark.parametrize("seed", range(4))
async def test_what_was_written_outlives_a_kill_and_a_torn_last_write(tmp_path, seed):
    async with running_redis(tmp_path) as client:
        client.set("kept", b"ends in zeros\0\0")
    command = b"*3\r\n$3\r\nSET\r\n$4\r\ntorn\r\n$5\r\nvalue\r\n"
    (log,) = tmp_path.glob("redis/*/*.incr.aof")
    with log.open("ab") as file:
        file.write(command[: random.Random(seed).randrange(len(command))] + bytes(4096 * (seed % 2)))
    async with running_redis(tmp_path) as client:
        client.set("later", "too")
    async with running_redis(tmp_path) as client:
        assert client.mget("kept", "torn", "later") == [b"ends in zeros\0\0", None, b"too"]


async def test_damage_before_the_end_is_named_and_nothing_is_cut_off(tmp_path):
    async with running_redis(tmp_path) as client:
        client.set("a", "b")
    (log,) = tmp_path.glob("redis/*/*.incr.aof")
    log.write_bytes(damaged := b"?" + log.read_bytes()[1:])
    with pytest.raises(StartError, match=f"redis failed in {tmp_path}.*redis-check-aof"):
        async with running_redis(tmp_path):
            pass
    assert log.read_bytes() == damaged


def test_a_folder_in_use_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(data_dir, "_OWNER_SECONDS", 0.1)
    with open_data_dir(tmp_path) as data:
        with pytest.raises(StartError, match="in use by another `baton up`"), open_data_dir(tmp_path):
            pass
        assert data.run.exists()


def test_a_start_waits_for_the_services_of_a_killed_one(tmp_path, monkeypatch):
    with open_data_dir(tmp_path) as data:
        command = [sys.executable, "-c", "import sys, time; sys.stdin.read(); time.sleep(0.2)"]
        child = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[data.children_lock])
    with child:
        with monkeypatch.context() as patched:
            patched.setattr(data_dir, "_CHILDREN_SECONDS", 0.1)
            with pytest.raises(StartError, match="in use by an earlier start"), open_data_dir(tmp_path):
                pass
        child.stdin.close()
        with open_data_dir(tmp_path):
            assert child.wait(1) == 0


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [("notes.txt", "mine", "holds other files, such as 'notes.txt'"), ("format", "baton-data-v2\n", "upgrade Baton")],
)
def test_a_folder_of_something_else_is_left_as_it_is(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    tmp_path.chmod(0o755)
    with pytest.raises(StartError, match=cause), open_data_dir(tmp_path):
        pass
    assert (os.listdir(tmp_path), stat.S_IMODE(tmp_path.stat().st_mode)) == ([name], 0o755)
    with pytest.raises(StartError, match="not a folder"), open_data_dir(tmp_path / name):
        pass


def test_a_full_disk_is_named_and_leaves_a_folder_that_opens_later(tmp_path, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(os, "fsync", lambda _: Path("/dev/full").write_text("x"))
        with pytest.raises(StartError, match=r"cannot keep state in .*No space left"), open_data_dir(tmp_path):
            pass
    with open_data_dir(tmp_path):
        assert (tmp_path / "format").read_text() == "baton-data-v1\n"
