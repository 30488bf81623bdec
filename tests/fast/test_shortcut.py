"""A stream that takes the short ways has the same bytes as one that vLLM's own classes write."""

import asyncio
import json
import random
import re

import msgspec
import pytest

from baton.common.budget import Budget
from baton.common.http import WRITE_NOW
from baton.common.settings import Limits
from baton.frontend.interface import BODY, Body, Weight, current_request
from baton.router.request.delivery import Mailbox
from baton.v1.types_pb2 import Output, Usage
from tests.support.stack import api_layer

AWKWARD = 'naïve 🙂 日本語 <|im_end|><|im_start|> "text":"\\" \x00\x1f\x7f\u2028\t</s> 12 END of it'
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
PLAIN = [
    {},
    {"stream_options": {"include_usage": True}},
    {"stop": ["END", "never said at all"], "stream_options": {"include_usage": True}},
    {"stop": " of", "include_stop_str_in_output": True, "min_tokens": 5},
    {"skip_special_tokens": False, "spaces_between_special_tokens": False},
    {"request_id": '"index":0,"text":"%d'},
]
NOT_PLAIN = [{"return_token_ids": True}, {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}]


class Call:
    """Stands in for the router, with a client that is not always ready."""

    block_size = 0
    cache = ""
    mix = first_called = None

    def __init__(self, is_ready):
        self.budget, self.is_ready, self.started = Budget(Limits()), is_ready, asyncio.Event()
        self.body, self.shortcuts = b"", 0

    def start(self, prompt):
        self.decoder, self.mailbox = prompt.decoder, Mailbox(prompt.decoder)
        self.started.set()
        return self.mailbox.read()

    def random_bits(self):
        return 7

    def write_now(self, event):
        if ready := self.is_ready():
            self.body += event
            self.shortcuts += 1
        return ready

    async def send(self, message):
        self.body += message.get("body", b"")


async def streamed(fields, steps, is_ready=None, pause=lambda: True):
    """Without `is_ready`, vLLM's output processor and handler do all the work."""
    api, call = await asyncio.to_thread(api_layer), Call(is_ready)
    fields = fields | {"stream": True, "max_tokens": 500}
    scope = {"type": "http", "method": "POST", "headers": [(b"content-type", b"application/json")]}
    scope |= {"path": "/v1/chat/completions" if "messages" in fields else "/v1/completions"}
    scope |= {BODY: Body(fields, "", Weight.TINY), WRITE_NOW: is_ready and call.write_now}
    inbox = asyncio.Queue()
    inbox.put_nowait({"body": msgspec.json.encode(fields)})
    current_request.set(call)
    serving = asyncio.create_task(api.app(scope, inbox.get, call.send))
    await asyncio.wait_for(call.started.wait(), 10)
    if not is_ready:
        call.decoder._plain = None
    for position, tokens in enumerate(steps):
        for _ in range(5 * pause()):
            await asyncio.sleep(0)
        output = Output(token_ids=tokens, usage=Usage(), finish_reason="length" * (position == len(steps) - 1))
        delta, stopped = call.decoder.decode(output, list(tokens))
        call.mailbox.deliver(output, delta)
        if stopped:
            break
    await asyncio.wait_for(serving, 10)
    return re.sub(rb'"created":\d+', b'"created":0', call.body), call.shortcuts


async def random_steps(rng):
    tokenizer = (await asyncio.to_thread(api_layer))._client.renderer.tokenizer
    tokens = rng.choices(range(400), k=30) + tokenizer.encode(AWKWARD) + rng.choices(range(49000), k=30)
    steps = []
    while tokens:
        steps.append(tokens[: (count := rng.choice((1, 1, 3)))])
        del tokens[:count]
    return steps


@pytest.mark.parametrize("prompt", [{"prompt": "Hi"}, CHAT], ids=["completion", "chat"])
@pytest.mark.parametrize("options", [*PLAIN, *NOT_PLAIN, {"echo": True}], ids=str)
async def test_the_bytes_are_the_same(prompt, options):
    for seed in range(5):
        rng = random.Random(seed)
        steps = await random_steps(rng)

        ours, shortcuts = await streamed(prompt | options, steps, lambda rng=rng: rng.random() < 0.8)

        assert ours == (await streamed(prompt | options, steps))[0]
        assert "echo" in options or (shortcuts > 8) == (options in PLAIN)


@pytest.mark.parametrize("seed", range(5))
async def test_no_delta_overtakes_those_that_the_handler_has_yet_to_send(seed):
    def text_and_usage(body):
        events = [json.loads(line[6:]) for line in body.split(b"\n") if line.startswith(b"data: {")]
        return "".join(choice["text"] for each in events for choice in each["choices"]), events[-1]["usage"]

    rng, fields = random.Random(seed), {"prompt": "Hi", "stream_options": {"include_usage": True}}
    steps = await random_steps(rng)

    ours, shortcuts = await streamed(fields, steps, lambda: rng.random() < 0.7, lambda: rng.random() < 0.4)

    assert shortcuts
    assert text_and_usage(ours) == text_and_usage((await streamed(fields, steps))[0])
