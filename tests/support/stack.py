"""Routers and scripted workers in this process, over real HTTP, gRPC and Redis and vLLM's real API layer."""

import asyncio
import contextlib
import functools
import os
import ssl
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from unittest.mock import patch

import httpx

from baton.cli.router import load_api, set_api_environment
from baton.common.network import free_ports
from baton.common.settings import RouterSettings, WorkerSettings
from baton.context.service import ContextService
from baton.frontend.interface import WorkerFlags
from baton.generation.service import GenerationService
from baton.router.core import Router
from baton.router.server import serve_router
from baton.worker.server import Worker
from harness.events import Event, EventParser
from harness.scripted import FINGERPRINT, MODEL, Script, ScriptedEngine

_TRUST = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # httpx would load every root certificate for each client
_TOKENIZER_POOLS: dict[type, type] = {}


@functools.cache
def api_layer(model=MODEL, worker_flags=None, flags=(), *, is_routers_model=False):
    """Blocks, and runs an event loop of its own."""
    model_args, trust = f"--max-model-len={FINGERPRINT.max_model_len}", "any" if is_routers_model else "safe"
    settings = RouterSettings(model_args=model_args, vllm_args=flags, worker_flags=trust)
    of_workers = None if worker_flags is None else WorkerFlags(worker_flags, is_routers_model)
    with patch.dict(os.environ, VLLM_ALLOW_LONG_MAX_MODEL_LEN="1"):
        set_api_environment(settings)  # before the next line imports vLLM
        with (
            patch("vllm.renderers.hf.maybe_make_thread_pool", _share_tokenizer_pool),
            patch("baton.frontend.layer.forget_tokenizers"),
        ):
            return load_api(settings, model, of_workers)


def _share_tokenizer_pool(tokenizer, copies):
    """Copies of a tokenizer take seconds to make, so all API layers of one tokenizer borrow from the same two."""
    from vllm.tokenizers.hf import maybe_make_thread_pool

    kind = type(tokenizer)  # vLLM makes a class for each tokenizer, and keeps the pool in a subclass of that
    if kind not in _TOKENIZER_POOLS:
        _TOKENIZER_POOLS[kind] = type(maybe_make_thread_pool(tokenizer, min(copies, 2)))
    tokenizer.__class__ = _TOKENIZER_POOLS[kind]


async def until(condition: Callable[[], object], seconds: float = 30) -> None:
    async with asyncio.timeout(seconds):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@dataclass
class RunningWorker:
    worker: Worker
    engine: ScriptedEngine
    life: asyncio.Task


@dataclass
class Front:
    router: Router
    http: httpx.AsyncClient
    grpc_address: str
    stop: asyncio.Event
    life: asyncio.Task

    @contextlib.asynccontextmanager
    async def stream(self, body: dict, path: str = "/v1/completions", **headers: str):
        """Yields the reply and its events."""
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        async with self.http.stream("POST", path, json=body | {"stream": True}, headers=headers) as reply:

            async def events() -> AsyncIterator[Event]:
                parser = EventParser()
                async for line in reply.aiter_lines():
                    if event := parser.take(line):
                        yield event

            async with contextlib.aclosing(events()) as iterator:
                yield reply, iterator


class Stack(contextlib.AsyncExitStack):
    def __init__(self, redis_url: str | None, **shared) -> None:
        super().__init__()
        self.workers: list[RunningWorker] = []
        self._shared = {"redis": redis_url, "cluster": uuid.uuid4().hex, "drain_seconds": 5} | shared
        self._lives: list[asyncio.Task] = []

    async def __aexit__(self, *exception) -> None:
        await super().__aexit__(*exception)
        for life in self._lives:
            life.cancel()
        await asyncio.gather(*self._lives, return_exceptions=True)

    async def add_worker(self, role: str, script: Script | None = None, **settings) -> RunningWorker:
        ports = dict(zip(("port", "http_port", "kv_port"), free_ports(3), strict=True))
        engine = ScriptedEngine(script)
        settings = WorkerSettings(id=f"{role}-{len(self.workers)}", **ports | self._shared | settings)
        worker = Worker(role, settings, lambda: engine)
        life = asyncio.create_task(worker.serve([ContextService(worker), GenerationService(worker)]))
        self._lives.append(life)
        self.workers.append(running := RunningWorker(worker, engine, life))
        await until(lambda: worker.host.state == "ready" or life.done())
        await asyncio.sleep(0.02)  # its first heartbeat
        return running

    async def add_router(self, wait: bool = True, **settings) -> Front:
        flags = settings.pop("vllm_args", ())
        await asyncio.to_thread(api_layer, MODEL, None, flags)

        def load_api(model, worker_flags):
            if worker_flags is None:
                return api_layer(model, None, flags)
            if worker_flags.is_routers_model:
                return api_layer(model, tuple(worker_flags.flags), flags, is_routers_model=True)
            return api_layer(model, tuple(worker_flags.flags))

        port, grpc_port = free_ports(2)
        defaults = {"port": port, "grpc_port": grpc_port, "min_workers": len(self.workers) or 1}
        router, stop = Router(RouterSettings(**defaults | self._shared | settings), load_api), asyncio.Event()
        life = asyncio.create_task(serve_router(router, stop))
        self._lives.append(life)
        client = httpx.AsyncClient(base_url=router.url, timeout=30, trust_env=False, verify=_TRUST)
        await until(lambda: life.done() or (router.pool.api and not (wait and router.why_unhealthy())))
        return Front(router, await self.enter_async_context(client), f"127.0.0.1:{grpc_port}", stop, life)

    async def start(self, **settings) -> Front:
        for worker in await asyncio.gather(self.add_worker("context"), self.add_worker("generation")):
            assert not worker.life.done(), worker.life.exception()
        return await self.add_router(**settings)

    async def wait_until_idle(self) -> None:
        await until(lambda: not any(each.engine.jobs or each.engine.held for each in self.workers), 5)


def completion(max_tokens: int = 8, **fields) -> dict:
    return {"prompt": PROMPT, "max_tokens": max_tokens, "return_token_ids": True} | fields


PROMPT = [1500, 1600, 1700]
