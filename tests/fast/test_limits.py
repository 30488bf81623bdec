"""Bad input gets a 4xx that names its cause, before any stream starts or any worker hears of it."""

import json
import random

import pytest

from baton.common.errors import RequestError
from baton.common.settings import Limits
from baton.router.front.http.limits import parse_body
from harness.scripted import expected_tokens
from tests.support.stack import completion

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
REFUSED = {
    "--max-prompts": {"prompt": ["a"] * 257},
    "--max-n": {"n": "129"},
    "--max-stop-strings": {"stop": list(map(str, range(65)))},
    "--max-stop-length": {"stop": "a" * 1025},
    "--max-schema-size": {"structured_outputs": {"regex": "a" * 300_000}},
    "--max-json-values": {"prompt": [1] * 1_000_001},
    "maximum context length": {"prompt": [1] * 131_073},
    "max allowed: 20": {"logprobs": 21},
    "kv_transfer_params": {"kv_transfer_params": {"do_remote_prefill": True}},
    "cannot set kv_transfer_params": {"vllm_xargs": {"kv_transfer_params": "x"}},
    "disaggregated_params": {"disaggregated_params": {}},
    "out of vocabulary": {"prompt": [10**6]},
    "stop_token_ids": {"stop_token_ids": [10**6], "min_tokens": 2},
    "seed": {"seed": 2**70},
    "prompt": {"prompt": []},
    "not a JSON object": {"temperature": float("nan")},
    "is not a JSON": {"prompt": "\ud800"},
    "regex": {"structured_outputs": {"regex": "(("}},
}


@pytest.mark.parametrize("cause", REFUSED)
async def test_a_refusal_names_its_cause(front, shared_stack, cause):
    submitted = sum(each.engine.submitted for each in shared_stack.workers)
    body = json.dumps(completion(stream=True) | REFUSED[cause])
    reply = await front.http.post("/v1/completions", content=body, headers={"content-type": "application/json"})
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]
    assert sum(each.engine.submitted for each in shared_stack.workers) == submitted


async def test_a_huge_body_is_refused_whether_or_not_it_declares_its_size(stack):
    async def chunks():
        for _ in range(20):
            yield b" " * 100

    front = await stack.start(max_body_size=1000)
    for content in (b" " * 2000, chunks()):
        reply = await front.http.post("/v1/messages", content=content)
        assert (reply.status_code, reply.json()["error"]["type"]) == (413, "request_too_large")
        assert "--max-body-size" in reply.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([IMAGE] * 17, "--max-images"),
        (json.loads("[" * 70 + "]" * 70), "--max-json-depth"),
        ("word " * 200_000, "maximum context length"),
    ],
    ids=["images", "depth", "text"],
)
async def test_a_chat_past_a_limit_is_refused(front, content, cause):
    reply = await front.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": content}]})
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


async def test_a_body_as_windows_saves_it_is_the_same_request(front):
    body = json.dumps(completion(), indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    reply = await front.http.post("/v1/completions", content=body, headers={"content-type": "application/json"})
    assert reply.json()["choices"][0]["token_ids"] == expected_tokens(completion()["prompt"], 8)


async def test_a_prompt_of_128000_tokens_is_served(front):
    reply = await front.http.post("/v1/completions", json={"prompt": " word" * 128_000, "max_tokens": 2})
    assert reply.json()["usage"].items() >= {"prompt_tokens": 128_000, "completion_tokens": 2}.items()


@pytest.mark.parametrize("seed", range(5))
def test_nesting_is_measured_exactly_whatever_the_strings_hold(seed):
    rng = random.Random(seed)

    def text():
        return "".join(rng.choices('[]{}",\\a', k=rng.randrange(12)))

    for _ in range(100):
        depth, value = rng.randrange(1, 12), text()
        for _ in range(depth - 1):
            value = rng.choice([[text(), value], {text(): value}])
        body = json.dumps({"value": value}).encode()
        assert parse_body(body, Limits(max_json_depth=depth)).fields == {"value": value}
        with pytest.raises(RequestError, match="max-json-depth"):
            parse_body(body, Limits(max_json_depth=depth - 1))


async def test_no_tokens_are_no_text(front):
    assert (await front.http.post("/detokenize", json={"tokens": []})).json() == {"prompt": ""}
