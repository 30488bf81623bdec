"""Sends a test request to each version that joins beside another. It gets no other request until it has answered."""

import asyncio
import logging
from typing import Any

import msgspec
from starlette.types import Message, Send

from baton.common.tasks import Tasks
from baton.frontend.interface import BODY
from baton.router.core import Router
from baton.router.front.http.limits import parse_body
from baton.router.front.http.relay import Relay
from baton.router.front.http.reply import Reply
from baton.router.pool.pool import Pool
from baton.router.pool.pools import RETRY_SECONDS
from baton.router.request.caller import Caller
from baton.router.request.request import Call
from baton.scheduling.shares import Tenant

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_TESTER = Caller("version-test", "version-test", Tenant("version-test"), "version-test", cache="version-test")
_TESTS: dict[str, dict[str, Any]] = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 2, "temperature": 0, "logprobs": 0},
    "/v1/embeddings": {"input": "Hello"},
    "/rerank": {"query": "Hello", "documents": ["Good day."]},
    "/pooling": {"input": "Hello"},
}
_CHAT = {"messages": [{"role": "user", "content": "Hello"}]}


class _Failed(Exception):
    pass


async def keep_testing_versions(router: Router, tasks: Tasks) -> None:
    running: dict[Pool, asyncio.Task[None]] = {}
    while True:
        running = {pool: task for pool, task in running.items() if not task.done()}
        router.pools.accept_workers()
        for pool in router.pools:
            if pool not in running and _is_due(pool):
                running[pool] = tasks.spawn(_test(router, pool))
        await asyncio.sleep(_POLL_SECONDS)


def _is_due(pool: Pool) -> bool:
    if pool.is_proven or pool.problem or not pool.api or pool.api.needs_tasks:
        return False
    return bool(pool.fleet.available) and all(each.api or each.problem for each in pool.predecessors)


async def _test(router: Router, pool: Pool) -> None:
    """A version must also serve what the one before it does, or that one's clients would all get errors."""
    in_use = [
        each for each in pool.siblings if each.is_proven and (each.fleet.workers or router.pools.is_updating(each))
    ]
    model = pool if pool.is_accepted else next((each for each in (*in_use, *pool.predecessors) if each.api), pool)
    try:
        path = next(path for path in _TESTS if model.api and model.api.serves(path))
        if not (pool.api and pool.api.serves(path)):
            raise _Failed(f"it does not serve {path}")
        if _has_nan(await _answer(router, pool, path, _TESTS[path])):
            raise _Failed("its answer has values that are not numbers")
        if await _chat_problem(router, model) is None and (problem := await _chat_problem(router, pool)):
            raise _Failed(problem)
    except _Failed as failure:
        pool.problem = f"version failed its test request: {failure}"
        logger.error("Version %s of %s failed its test request: %s", pool.version, pool.name, failure)
        if pool is router.pools.first:  # any other is loaded again, which clears its problem
            await asyncio.sleep(RETRY_SECONDS)
            pool.problem = None
    else:
        logger.info("Version %s of %s has answered its test request", pool.version, pool.name)
        pool.pass_test()


async def _chat_problem(router: Router, pool: Pool) -> str | None:
    try:
        await _answer(router, pool, "/tokenize", _CHAT)
    except _Failed as failure:
        return str(failure)
    return None


def _has_nan(reply: dict[str, Any]) -> bool:
    """The API layer writes a NaN as null."""
    match reply:
        case {"choices": [{"logprobs": {"token_logprobs": values}}]} | {"data": [{"embedding": values}]}:
            return None in values
        case {"results": [{"relevance_score": score}]}:
            return score is None
    return False


async def _answer(router: Router, pool: Pool, path: str, fields: dict[str, Any]) -> dict[str, Any]:
    assert pool.api
    messages: list[Message] = []

    async def keep(message: Message) -> None:
        messages.append(message)

    send: Send = keep
    raw = msgspec.json.encode(fields)
    body = parse_body(raw, router.settings, path)
    headers = [(b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers, BODY: body}
    request = router.requests.open(
        Call(_TESTER, Reply(send, closes=False).request_id, pool.version, pool, is_counted=False)
    )
    await Relay(request, router.settings, scope, raw, send, None).serve(pool.api.app, asyncio.Future[Message])
    reply: dict[str, Any] = msgspec.json.decode(b"".join(message.get("body", b"") for message in messages))
    if "error" in reply:
        raise _Failed(reply["error"]["message"])
    return reply
