"""vLLM's errors reach the log, unless they only repeat a refusal that the client has been sent."""

import logging

import pytest

from baton.common.logs import _hold_vllm
from tests.support.stack import completion, until


@pytest.fixture
def logged():
    records, handler = [], logging.Handler()
    handler.emit = records.append
    handler.addFilter(_hold_vllm)
    logging.getLogger().addHandler(handler)
    yield lambda: [each.getMessage() for each in records if each.name == "vllm.test"]
    logging.getLogger().removeHandler(handler)


@pytest.fixture
def failing_parser(front, monkeypatch):
    """Logs an error of vLLM's in each call, as a tool parser does that cannot read an answer."""
    client = front.router.pool.api._client
    prepare = client.prepare

    def log_and_prepare(*arguments):
        logging.getLogger("vllm.test").error("it failed")
        return prepare(*arguments)

    monkeypatch.setattr(client, "prepare", log_and_prepare)
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)


async def test_an_error_is_logged_even_if_the_client_then_leaves(front, logged, failing_parser):
    async with front.stream(completion(30_000)) as (_, events):
        await anext(events)
    await until(lambda: not front.router.requests.live)
    await until(logged, 2)
    assert logged() == ["it failed"]


async def test_a_clients_mistake_is_not_logged_as_an_error(front, logged, failing_parser):
    reply = await front.http.post("/v1/completions", json=completion(stop_token_ids=[10**6]))
    assert reply.status_code == 400
    assert logged() == []
