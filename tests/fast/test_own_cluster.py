"""A user's commands find the admin key of their `baton up`, and send it nowhere else."""

import asyncio
import contextlib
import os
import socket

import pytest
from aiohttp import web

from baton.cli import control_server, scale
from baton.cli.admin import call_router
from baton.cli.checkpoint import Checkpoint
from baton.cli.control import own_admin_key, split_url
from baton.cli.data_dir import open_data_dir
from baton.cli.doctor import _why_no_transfer
from baton.cli.layout import lay_out
from baton.cli.main import parse
from baton.cli.supervisor import Supervisor
from baton.common.errors import StartError
from baton.common.network import free_ports

NAMES = {"localhost": ["::1", "127.0.0.1"], "elsewhere": ["192.0.2.1"], "both": ["192.0.2.1", "127.0.0.1"]}


@pytest.fixture
async def cluster(tmp_path):
    """Starts the control socket of a `baton up`, without its services, and gives its port and key."""
    async with contextlib.AsyncExitStack() as stack:

        async def cluster(*flags):
            (port,) = free_ports(1)
            data = stack.enter_context(open_data_dir(tmp_path))
            args = parse(["up", f"--port={port}", "--api-key=inference", "--dry-run", *flags])
            layout = lay_out(args, data, lambda model: Checkpoint({}, 1, is_downloaded=True))
            await stack.enter_async_context(control_server.ControlServer(layout, Supervisor(1)).listening())
            return port, data.admin_key()

        yield cluster


@pytest.fixture
def names(monkeypatch):
    def look_up(host, *_, **__):
        return [(0, 0, 0, "", (address, 0)) for address in NAMES.get(host, [host])]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)


@pytest.fixture
async def echo():
    """Servers that answer with the credential that they got."""

    async def answer(request):
        if "to" in request.query:
            raise web.HTTPFound(request.query["to"])
        return web.json_response(request.headers.get("Authorization"))

    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    yield lambda port: web.TCPSite(runner, "127.0.0.1", port).start()
    await runner.cleanup()


def sent(port, *flags, path="/"):
    return asyncio.to_thread(call_router, parse(["status", f"--url=127.0.0.1:{port}", *flags]), path)


@pytest.mark.parametrize(
    ("flags", "url", "sent_to"),
    [
        ([], "http://127.0.0.1:{port}/v1", "http://127.0.0.1:{port}/v1"),
        ([], "localhost:{port}", "http://127.0.0.1:{port}"),
        (["--routers=2"], "127.0.0.1:{next}", "http://127.0.0.1:{next}"),
        (["--host=0.0.0.0"], "localhost:{port}", "http://127.0.0.1:{port}"),
        (["--ssl-certfile=a", "--ssl-keyfile=b"], "https://localhost:{port}", "https://localhost:{port}"),
        (["--ssl-certfile=a", "--ssl-keyfile=b"], "http://localhost:{port}", None),
        ([], "127.0.0.1:{next}", None),
        ([], "127.0.0.2:{port}", None),
        (["--host=0.0.0.0"], "[::1]:{port}", None),
        (["--host=0.0.0.0"], "elsewhere:{port}", None),
        (["--host=0.0.0.0"], "both:{port}", None),
        (["--uds=socket"], "127.0.0.1:{port}", None),
    ],
)
async def test_the_key_is_only_for_the_clusters_own_addresses(cluster, names, flags, url, sent_to):
    port, key = await cluster(*flags)
    found = await asyncio.to_thread(own_admin_key, split_url(url.format(port=port, next=port + 1)))
    assert (found and (found[0].geturl(), found[1])) == (sent_to and (sent_to.format(port=port, next=port + 1), key))


async def test_it_wins_over_the_inference_key_but_not_over_one_that_is_given(cluster, echo, monkeypatch):
    (port, key), (other,) = await cluster(), free_ports(1)
    await echo(port)
    await echo(other)
    monkeypatch.setenv("BATON_API_KEY", "inference,second")
    assert [await sent(port), await sent(other)] == [f"Bearer {key}", "Bearer inference"]
    assert await sent(port, "--api-key=given") == "Bearer given"


async def test_it_follows_no_redirect_and_passes_no_proxy(cluster, echo, monkeypatch):
    (port, key), (other, no_proxy_there) = await cluster(), free_ports(2)
    await echo(port)
    await echo(other)
    assert await sent(port, path=f"/?to=http://127.0.0.1:{other}/") is None
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{no_proxy_there}")
    monkeypatch.setenv("no_proxy", "")
    assert await sent(port) == f"Bearer {key}"


@pytest.mark.parametrize("side", ["baton.cli.control_server", "baton.cli.control"])
async def test_neither_end_talks_to_another_user(cluster, monkeypatch, side):
    def as_another_user(connection):
        with monkeypatch.context() as patched:
            patched.setattr(os, "getuid", lambda: os.geteuid() + 1)
            return is_own_user(connection)

    port, _ = await cluster()
    is_own_user = control_server.is_own_user
    monkeypatch.setattr(f"{side}.is_own_user", as_another_user)
    assert await asyncio.to_thread(own_admin_key, split_url(f"127.0.0.1:{port}")) is None


async def test_the_same_user_may_ask_from_another_container(cluster, monkeypatch):
    def without_a_pid(connection, level, option, *size):  # as Linux reports a process of another PID namespace
        value = getsockopt(connection, level, option, *size)
        return bytes(4) + value[4:] if (level, option) == (socket.SOL_SOCKET, socket.SO_PEERCRED) else value

    port, key = await cluster()
    getsockopt = socket.socket.getsockopt
    monkeypatch.setattr(socket.socket, "getsockopt", without_a_pid)
    assert (await asyncio.to_thread(own_admin_key, split_url(f"127.0.0.1:{port}")))[1] == key


@pytest.mark.parametrize(("host", "answer"), [("localhost", "still starting"), ("elsewhere", "no `baton up`")])
async def test_scale_is_for_this_machines_cluster_alone(cluster, names, host, answer):
    port, _ = await cluster()
    with pytest.raises(StartError, match=answer):
        await asyncio.to_thread(scale.run, parse(["scale", "--generation=2", f"--url={host}:{port}"]))


@pytest.mark.parametrize(
    ("workers", "fails"),
    [("a:generation", False), ("a:context b:generation", False), ("a:context a:generation", True), ("", True)],
)
def test_the_doctor_expects_a_transfer_only_of_a_model_with_both_roles(workers, fails):
    (finding,) = _why_no_transfer(
        [dict(zip(("model", "role"), each.split(":"), strict=True), tasks=["generate"]) for each in workers.split()]
    )
    assert bool(finding.mend) == fails
