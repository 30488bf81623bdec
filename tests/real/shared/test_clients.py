"""The official clients, the typed gRPC client and the examples."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from baton.client import Client
from harness.cluster import MODEL
from harness.programs import ROOT, run
from harness.requests import NAMED_TOOL, STORY, WEATHER, chat, complete, saying

ARGUMENTS = {"city": "Oslo", "unit": "celsius"}
HERMES_CALL = f"<tool_call>{json.dumps({'name': 'weather', 'arguments': ARGUMENTS})}</tool_call>"


def openai_client(router):
    return openai.OpenAI(base_url=f"{router.url}/v1", api_key="none", max_retries=0)


@pytest.mark.parametrize("example", ["openai_chat.py", "anthropic_messages.py", "grpc_client.py", "grpcurl.sh"])
def test_an_example_runs(cluster, example):
    interpreter = sys.executable if example.endswith(".py") else "sh"
    address = cluster.grpc_address if "grpc" in example else cluster.url
    assert "Paris" in run(interpreter, ROOT / "examples" / example, address)


@pytest.mark.parametrize(
    "choice",
    [
        {"tool_choice": "auto", "extra_body": saying(HERMES_CALL)},
        {"tool_choice": "required", "parallel_tool_calls": False, "extra_body": {"repetition_penalty": 1.5}},
        {"tool_choice": NAMED_TOOL["tool_choice"]},
    ],
    ids=["auto", "required", "named"],
)
def test_tool_calls_whole_and_streamed(cluster, choice):
    request = chat("Weather in Oslo?", model=MODEL, tools=[WEATHER], max_tokens=80, **choice)
    completions = openai_client(cluster).chat.completions
    call = completions.create(**request).choices[0].message.tool_calls[0].function
    assert (call.name, json.loads(call.arguments).keys()) == ("weather", ARGUMENTS.keys())
    deltas = [
        each for chunk in completions.create(**request, stream=True) for each in chunk.choices[0].delta.tool_calls or ()
    ]
    streamed = "".join(delta.function.arguments or "" for delta in deltas if delta.index == 0)
    assert json.loads(streamed) == json.loads(call.arguments)


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_continues_on_another_router(cluster, stream):
    first, second = (openai_client(router).responses for router in cluster.routers)
    options = {"model": MODEL, "max_output_tokens": 16, "temperature": 0}
    earlier = first.create(input="My name is Ada.", stream=stream, **options)
    earlier = list(earlier)[-1].response if stream else earlier
    later = second.create(input="What is my name?", previous_response_id=earlier.id, **options)
    history = [("user", "My name is Ada."), ("assistant", earlier.output_text), ("user", "What is my name?")]
    spelled_out = first.create(input=[{"role": role, "content": text} for role, text in history], **options)
    assert (later.output_text, later.usage.input_tokens) == (spelled_out.output_text, spelled_out.usage.input_tokens)
    assert second.retrieve(earlier.id).output_text == earlier.output_text


def test_a_chained_response_sees_the_tool_call_before_it(cluster):
    first, second = (openai_client(router).responses for router in cluster.routers)
    options = {"model": MODEL, "temperature": 0, "tools": [{"type": "function", **WEATHER["function"]}]}
    asked = {"role": "user", "content": "Weather in Oslo?"}
    named = {"type": "function", "name": "weather"}
    earlier = first.create(input=[asked], tool_choice=named, max_output_tokens=80, **options)
    (call,) = earlier.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "12 degrees"}
    later = second.create(input=[result], previous_response_id=earlier.id, max_output_tokens=4, **options)
    spelled_out = first.create(input=[asked, call, result], max_output_tokens=4, **options)
    assert (later.output_text, later.usage.input_tokens) == (spelled_out.output_text, spelled_out.usage.input_tokens)
    assert [item.type for item in first.input_items.list(later.id)] == [result["type"], call.type, "message"]
    first.delete(later.id)
    with pytest.raises(openai.NotFoundError):
        second.retrieve(later.id)


def test_concurrent_anthropic_streams_share_no_state(cluster):
    messages = anthropic.Anthropic(base_url=cluster.url, api_key="none", max_retries=0).messages
    questions = [chat(f"What is the capital of {country}?") for country in ("France", "Italy", "Japan", "Peru")]

    def ask(question):
        options = {"max_tokens": 12, "extra_body": {"temperature": 0}}
        with messages.stream(model=MODEL, messages=question["messages"], **options) as stream:
            message = stream.get_final_message()
        return message.content[0].text

    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(ask, questions))
    assert texts == [cluster.post(question).json()["choices"][0]["message"]["content"] for question in questions]
    assert messages.count_tokens(model=MODEL, messages=questions[0]["messages"]).input_tokens > 10


def test_grpc_answers_as_http_does(handing_off):
    over_http = handing_off.post(complete(logprobs=2, return_token_ids=True)).json()["choices"][0]
    with Client(handing_off.grpc_address) as client:
        for prompt in (STORY, over_http["prompt_token_ids"]):
            (choice,) = client.complete(prompt, max_tokens=12, temperature=0, logprobs=2).choices
            assert (choice.text, list(choice.token_ids)) == (over_http["text"], over_http["token_ids"])
            assert [each.logprob for each in choice.logprobs] == pytest.approx(
                over_http["logprobs"]["token_logprobs"], abs=2e-3
            )
        assert handing_off.get(f"/v1/requests/{client.last_request_id}")["transferred_tokens"]
        request = chat("Weather in Oslo?", max_tokens=80, **NAMED_TOOL)
        (call,) = handing_off.post(request).json()["choices"][0]["message"]["tool_calls"]
        reply = client.complete(request["messages"], max_tokens=80, temperature=0, **NAMED_TOOL)
    assert [(each.name, each.arguments) for each in reply.choices[0].tool_calls] == [
        ("weather", call["function"]["arguments"])
    ]
