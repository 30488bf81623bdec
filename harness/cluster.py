"""A real cluster, started with `baton up`."""

import contextlib
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from baton.common.errors import StartError
from baton.common.network import free_ports, listen
from harness.events import Event, EventParser
from harness.programs import Server, descendants, engine_of, serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_SECONDS = 600


class Api:
    """Any OpenAI-compatible server."""

    def __init__(self, url: str, **options) -> None:
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=300, trust_env=False, **options)

    def get(self, path: str) -> dict:
        return self.http.get(path).raise_for_status().json()

    def post(self, body: dict, **headers: str) -> httpx.Response:
        reply = self.http.post(_path_of(body), json=body, headers=headers)
        assert reply.status_code == 200, reply.text
        return reply

    @contextlib.contextmanager
    def stream(self, body: dict, **headers: str) -> Iterator[tuple[httpx.Response, Iterator[Event]]]:
        with self.http.stream("POST", _path_of(body), json=body | {"stream": True}, headers=headers) as reply:
            assert reply.status_code == 200, reply.read()
            yield reply, filter(None, map(EventParser().take, reply.iter_lines()))

    def events(self, body: dict) -> list[Event]:
        with self.stream(body) as (_, events):
            return list(events)

    def record(self, reply: httpx.Response) -> dict:
        return self.get(f"/v1/requests/{reply.headers['X-Request-Id']}")

    def final_record(self, reply: httpx.Response) -> dict:
        """Through any router, which may have to wait until another has written it."""
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            found = self.http.get(f"/v1/requests/{reply.headers['X-Request-Id']}")
            if found.is_success and found.json()["state"] == "finished":
                return found.json()
            time.sleep(0.02)
        raise AssertionError(found.text)

    def is_healthy(self) -> bool:
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health").is_success
        return False


def _path_of(body: dict) -> str:
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


class Cluster(Api):
    """It is also its own first router."""

    def __init__(self, server: Server, **options) -> None:
        urls, grpc_addresses = re.search(r"s at (.*) \(gRPC at (.*)\)", server.log.read_text()).groups()
        self.server = server
        self._was_signalled = False
        self.routers = [Api(url, **options) for url in urls.split(", ")]
        self.grpc_address = grpc_addresses.split(", ")[0]
        super().__init__(self.routers[0].url, **options)

    def workers(self) -> dict[str, dict]:
        return {worker["id"]: worker for worker in self.get("/admin/cluster")["workers"]}

    def processes(self) -> list[psutil.Process]:
        return descendants(self.server.process.pid)

    def engine(self, worker_id: str) -> psutil.Process | None:
        return engine_of(self.workers()[worker_id]["pid"], worker_id)

    def worker_url(self, worker_id: str) -> str:
        return f"http://{self.workers()[worker_id]['metrics_address']}"

    def metrics(self, worker_id: str | None = None) -> dict[str, float]:
        """Each series, summed over its labels."""
        totals: dict[str, float] = {}
        text = self.http.get(f"{self.worker_url(worker_id) if worker_id else ''}/metrics").text
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                totals[sample.name] = totals.get(sample.name, 0) + sample.value
        return totals

    def signal(self, worker_id: str, number: int, *, engine: bool = False) -> None:
        os.kill(self.engine(worker_id).pid if engine else self.workers()[worker_id]["pid"], number)
        self._was_signalled = True

    def wait_until(self, condition: Callable[[], object], what: str, seconds: float = START_SECONDS) -> None:
        self.server.wait_until(condition, what, seconds)

    def wait_until_whole(self, *, settle: bool = False) -> None:
        """`settle` is for a fault that has just been caused other than by `signal`."""

        def is_whole(router: Api) -> bool:
            return router.is_healthy() and {each["state"] for each in router.get("/admin/cluster")["workers"]} == {
                "ready"
            }

        if settle or self._was_signalled:
            time.sleep(0.5)  # until the routers have heard of it
            self._was_signalled = False
        self.wait_until(lambda: all(map(is_whole, self.routers)), "every service is ready")

    def wait_until_nothing_is_held(self, seconds: float = 5) -> None:
        held = ("running", "waiting", "held_handles", "reserved_streams", "kv_used_bytes")
        self.wait_until(
            lambda: not any(worker[name] for worker in self.workers().values() for name in held), "all is free", seconds
        )


def _free_pair() -> int:
    while True:
        (port,) = free_ports(1)
        with contextlib.suppress(StartError, OverflowError):
            listen("127.0.0.1", port + 1).close()
            return port


@contextlib.contextmanager
def baton_up(
    folder: Path, *flags: object, program="baton", http: dict | None = None, data_dir: Path | None = None, **options
) -> Iterator[Cluster]:
    """Without `data_dir` it starts with no state, and leaves its own in `folder`."""
    flags += ("--port", _free_pair(), "--data-dir", data_dir or tempfile.mkdtemp(prefix="data-", dir=folder))
    with serving(folder / "up.log", program, "up", *flags, **options) as server:
        server.wait_until(lambda: "Try:" in server.log.read_text(), "the cluster is ready", START_SECONDS)
        yield Cluster(server, **http or {})
