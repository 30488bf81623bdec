"""The routes and chains of stored responses, and the prompt of a resumed request."""

import hashlib
import time
import uuid
from datetime import datetime
from types import SimpleNamespace

import msgspec
import openai
import pytest
from openai.types.responses import ResponseFunctionToolCall
from openai.types.responses.response_item_list import ResponseItemList
from openai_harmony import Author, Message, Role
from vllm.entrypoints.openai.parser.harmony_utils import get_system_message
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses

from baton.frontend.interface import current_request
from baton.state import token_logs
from harness.events import parse_events
from harness.scripted import MODEL
from tests.support.garbage import garbage_types

TEMPLATE = (
    "{{ strftime_now('%d %B %Y %H:%M') }}{% for each in messages %} {{ each.role }}: {{ each.content }}"
    "{{ each.tool_call_id }}{% for call in each.tool_calls or [] %}{{ call | tojson }}{% endfor %}{% endfor %}"
)
LONG_AGO = 1_000_000_000
SHORT = {"max_output_tokens": 4}


@pytest.fixture(scope="module")
async def printing(front, shared_stack):
    """A router whose template prints the time and every tool call."""
    return await shared_stack.add_router(vllm_args=(f"--chat-template={TEMPLATE}",))


@pytest.fixture
async def client(front):
    async with openai.AsyncOpenAI(base_url=f"{front.router.url}/v1", api_key="any", max_retries=0) as client:
        yield client


@pytest.fixture
def long_ago(monkeypatch):
    """New logs begin then, and not on the clock that templates would read."""
    monkeypatch.setattr(token_logs, "time", SimpleNamespace(time=lambda: LONG_AGO, localtime=time.localtime))


def resumable():
    return {"Idempotency-Key": uuid.uuid4().hex}


async def respond(front, **fields):
    reply = await front.http.post("/v1/responses", json=SHORT | fields, headers=resumable())
    assert reply.status_code == 200, reply.text
    return reply.json()


async def items_of(front, response_id):
    page = (await front.http.get(f"/v1/responses/{response_id}/input_items?order=asc")).json()
    return ResponseItemList.model_validate(page).data


async def test_a_model_is_found_by_an_id_with_slashes(front, client):
    assert (
        (await client.models.retrieve(MODEL)).id == (await front.http.get(f"/v1/models/{MODEL}")).json()["id"] == MODEL
    )
    with pytest.raises(openai.NotFoundError):
        await client.models.retrieve("no/such")


async def test_a_deleted_response_is_gone_and_its_successor_stays_whole(client):
    first = await client.responses.create(model=MODEL, input="One", **SHORT)
    second = await client.responses.create(model=MODEL, input="Two", previous_response_id=first.id, **SHORT)
    assert await client.responses.retrieve(first.id) == first
    await client.responses.delete(first.id)
    for call in (client.responses.retrieve, client.responses.delete, client.responses.input_items.list):
        with pytest.raises(openai.NotFoundError):
            await call(first.id)
    with pytest.raises(openai.NotFoundError):
        await client.responses.create(model=MODEL, input="Two", previous_response_id=first.id)
    texts = [item.content[0].text async for item in client.responses.input_items.list(second.id)]
    assert texts == ["Two", first.output_text, "One"]


async def test_a_refused_successor_with_the_same_id_changes_nothing(front):
    first = await respond(front, input="One")
    body = {"input": "Two", "request_id": first["id"], "previous_response_id": first["id"], "top_p": 7}
    assert (await front.http.post("/v1/responses", json=body)).status_code == 400
    assert (await front.http.get(f"/v1/responses/{first['id']}")).json() == first


async def test_input_items_come_in_pages(front, client):
    texts = [str(number) for number in range(25)]
    messages = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    response = await client.responses.create(model=MODEL, input=messages, instructions="Be brief.", **SHORT)
    for options, expected in [({}, texts[::-1]), ({"order": "asc", "limit": 7}, texts)]:
        items = client.responses.input_items.list(response.id, **options)
        assert [item.content[0].text async for item in items] == expected
    path = f"/v1/responses/{response.id}/input_items"
    page = ResponseItemList.model_validate((await front.http.get(path)).json())
    assert (len(page.data), page.has_more, page.first_id, page.last_id) == (20, True, page.data[0].id, page.data[-1].id)
    for query in ("limit=0", "limit=101", "limit=x", "order=up", "after=nothing"):
        reply = await front.http.get(f"{path}?{query}")
        assert reply.status_code == 400
        assert query.partition("=")[0] in reply.text


async def test_items_that_share_an_id_are_told_apart(front):
    said = {"type": "message", "id": "same", "role": "assistant", "content": [{"type": "output_text", "text": "Hm"}]}
    asked = {"role": "user", "content": [{"type": "input_text", "text": "So?"}]}
    items = await items_of(front, (await respond(front, input=[asked, said, said, asked]))["id"])
    assert [item.content[0].text for item in items] == ["So?", "Hm", "Hm", "So?"]
    assert items[1].id == "same"
    assert len({item.id for item in items}) == 4


@pytest.mark.parametrize("repeats_calls", [False, True])
async def test_a_chain_sees_its_tool_calls(printing, monkeypatch, long_ago, repeats_calls):
    history, last = [], None
    for turn in range(3):
        call = {"type": "function_call", "call_id": f"call_{turn}", "name": "weather", "arguments": f'{{"day":{turn}}}'}
        new = [{"type": "function_call_output", "call_id": f"call_{turn - 1}", "output": "Sun"}]
        new = new if turn else [{"role": "user", "content": "Weather?"}]
        with monkeypatch.context() as patch:
            output = [ResponseFunctionToolCall(**call)]
            patch.setattr(OpenAIServingResponses, "_make_response_output_items", lambda *_, o=output, **__: o)
            last = await respond(printing, input=history[-1:] * repeats_calls + new, previous_response_id=last)
        history, last = [*history, *new, call], last["id"]
    new = [{"type": "function_call_output", "call_id": "call_2", "output": "Rain"}]
    chained = await respond(printing, input=new, previous_response_id=last)
    spelled_out = await respond(printing, input=history + new)
    assert chained["output"][0]["content"] == spelled_out["output"][0]["content"]  # each token depends on the prompt
    items = await items_of(printing, chained["id"])
    assert [item.type for item in items] == ["message", *["function_call", "function_call_output"] * 3]
    assert [item.call_id for item in items[1:]] == [f"call_{turn // 2}" for turn in range(6)]


def chat_of_version_1():
    call = {"id": "call_2", "function": {"name": "weather", "arguments": {"day": 1}}, "type": "function"}
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_2", "content": "Sun"},
    ]


def harmony_of_version_1():
    call = Message.from_role_and_content(Role.ASSISTANT, '{"day":1}').with_recipient("functions.weather")
    result = Message.from_author_and_content(Author.new(Role.TOOL, "functions.weather"), "Sun")
    answer = Message.from_role_and_content(Role.ASSISTANT, "Sunny").with_channel("final")
    messages = get_system_message(), Message.from_role_and_content(Role.USER, "Weather?"), call, result, answer
    return [each.to_dict() for each in messages]


@pytest.mark.parametrize("messages", [chat_of_version_1, harmony_of_version_1])
async def test_a_response_of_version_1_is_shown_listed_and_continued(printing, long_ago, messages):
    response = await respond(printing, input="Weather?", instructions="Be brief.", store=False)
    key = printing.router.store.key("response", "anyone", hashlib.sha256(response["id"].encode()).hexdigest())
    stored = msgspec.json.encode({"response": response, "messages": messages(), "version": 1})
    await printing.router.store._redis.set(key, stored)
    assert (await printing.http.get(f"/v1/responses/{response['id']}")).json() == response
    asked, call, result = items = await items_of(printing, response["id"])
    assert (asked.content[0].text, call.name, call.arguments) == ("Weather?", "weather", '{"day":1}')
    assert (result.call_id, result.output) == (call.call_id, "Sun")

    chained = await respond(printing, input="And?", previous_response_id=response["id"])
    history = [*(each.to_dict() for each in items), *response["output"], {"role": "user", "content": "And?"}]
    spelled_out = await respond(printing, input=history)
    assert chained["output"][0]["content"] == spelled_out["output"][0]["content"]
    assert (await items_of(printing, chained["id"]))[:3] == items


@pytest.mark.parametrize("weight", [{}, {"chat_template_kwargs": {}}, {"bad_words": []}])
async def test_a_template_prints_the_time_of_the_first_call(printing, long_ago, weight):
    body = {"messages": [{"role": "user", "content": "Today?"}], "max_tokens": 1, "return_token_ids": True} | weight

    async def prompt(headers):
        reply = await printing.http.post("/v1/chat/completions", json=body, headers=headers)
        return (await printing.http.post("/detokenize", json={"tokens": reply.json()["prompt_token_ids"]})).text

    then = datetime.fromtimestamp(LONG_AGO).strftime("%d %B %Y %H:%M")
    assert then in await prompt(resumable())
    assert then not in await prompt({})


@pytest.mark.parametrize(("utc_offset", "date"), [(0, "2001-09-09"), (-7200, "2001-09-08")])
def test_harmony_prints_the_date_of_the_first_router(front, utc_offset, date):
    head = token_logs.Head("req_1", LONG_AGO, 0, utc_offset=utc_offset)
    token = current_request.set(SimpleNamespace(first_called=head.local_time))
    message = get_system_message()
    current_request.reset(token)
    assert message.content[0].conversation_start_date == date


async def test_a_log_is_not_continued_from_another_prompt(front, printing):
    path, key = "/v1/chat/completions", uuid.uuid4().hex
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 300}
    async with front.stream(body, path, Idempotency_Key=key) as (_, events):
        seen = [await anext(events) for _ in range(3)]
    headers = {"Idempotency-Key": key, "Last-Event-ID": seen[-1].id}
    refused = await printing.http.post(path, json=body | {"stream": True}, headers=headers)
    assert refused.status_code == 410
    assert "chat template" in refused.text
    rest = await front.http.post(path, json=body | {"stream": True}, headers=headers)
    assert parse_events(rest.text)[-2].data["choices"][0]["finish_reason"] == "length"


async def test_a_response_is_freed_when_it_has_been_sent(front):
    with garbage_types() as garbage:
        for _ in range(2):  # the first call is surely over by the end
            await respond(front, input="Hello")
    assert "ResponsesResponse" not in garbage
