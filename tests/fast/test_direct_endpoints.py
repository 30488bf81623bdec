"""The endpoints that Baton calls itself answer exactly as they do through FastAPI."""

import json
import re

import pytest

from harness.scripted import MODEL
from tests.support.stack import completion

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3}
CHANGES = [
    {},
    {"stream": True, "max_tokens": 1, "stream_options": {"include_usage": True}},
    {"max_tokens": "3", "unknown_field": 1},
    {"max_tokens": "many"},  # refused by the schema
    {"stream_options": {"include_usage": True}},  # by one of its validators
    {"model": "another"},  # by the handler
    {"temperature": -1},  # by an exception in the handler
    {"stop_token_ids": [10**9], "stream": True},  # by Baton's engine client
    {"prompt": None, "messages": []},
]
VARYING = re.compile(r'(cmpl-|msg_|resp_)\w+|"created(_at)?":\d+|"cached_tokens":\d+')


BODIES = {
    "/v1/completions": completion(3),
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT | {"model": MODEL},
    "/v1/messages/count_tokens": CHAT | {"model": MODEL},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 1, "store": False},
    "/tokenize": CHAT,
    "/detokenize": {"tokens": [1000]},
}


@pytest.mark.parametrize(("path", "body"), BODIES.items())
async def test_replies_and_errors_are_those_of_fastapi(handing_off, monkeypatch, path, body):
    front = handing_off  # so that one worker prefills all, as Anthropic's usage tells what was cached
    await front.http.post(path, json=body)
    calls = [(json.dumps(body | change), "application/json") for change in CHANGES]
    calls += [(json.dumps(body), kind) for kind in ("Application/JSON; charset=utf-8", "text/plain", "")]
    calls += [(text, "application/json") for text in ("", "{}")]

    async def replies():
        got = [await front.http.post(path, content=text, headers={"content-type": kind}) for text, kind in calls]
        return [(each.status_code, each.headers["content-type"], VARYING.sub("", each.text)) for each in got]

    direct = await replies()
    monkeypatch.setattr(front.router.pool.api, "app", front.router.pool.api.app._app)
    assert direct == await replies()
    assert {status for status, _, _ in direct} == {200, 400, 404}


async def test_a_handlers_own_fault_is_a_500_and_is_logged(front, monkeypatch, caplog):
    def fail(*arguments):
        raise KeyError("a bug")

    monkeypatch.setattr(front.router.pool.api._state.openai_serving_completion, "create_completion", fail)
    assert (await front.http.post("/v1/completions", json=completion())).status_code == 500
    assert "KeyError: 'a bug'" in caplog.text
