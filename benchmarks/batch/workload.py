"""The batches' lines and the interactive requests. Every call has new text, so that nothing is cached beforehand."""

import json
import os
import random
from dataclasses import replace

from baton.bench.schedule import Schedule, poisson_schedule
from baton.bench.text import Passage
from baton.bench.workloads import SHORT_PROMPT_TOKENS

# Lines and interactive requests have the same mean size, so that a token of either is the same amount of work.
OUTPUT_TOKENS = 32
# Lines of one length would all end together, and the server would swing between prefill and decode.
_LINE_OUTPUT_TOKENS = range(8, 2 * OUTPUT_TOKENS - 8 + 1)
PREFIX_TOKENS, _QUESTION_TOKENS, _ANSWER_TOKENS = 512, 32, 8


def interactive(rate: float, seconds: float, seed: int) -> Schedule:
    schedule = poisson_schedule("short", max(2, round(rate * seconds)), rate, seed)
    arrivals = (replace(each, request=replace(each.request, output_tokens=OUTPUT_TOKENS)) for each in schedule.arrivals)
    return replace(schedule, arrivals=tuple(arrivals))


def completions(model: str, lines: int) -> list[dict]:
    salt, lengths = os.urandom(16), random.Random(0)
    return [
        _body(model, lengths.choice(_LINE_OUTPUT_TOKENS), prompt=Passage(str(line), SHORT_PROMPT_TOKENS).text(salt))
        for line in range(lines)
    ]


def distinct_chats(model: str, lines: int) -> list[dict]:
    """Chats, since `vllm run-batch` takes no completions. Each has its own system message, so none is shared."""
    return [
        _chat(model, body["max_tokens"], system=body["prompt"], user="Go on.") for body in completions(model, lines)
    ]


def chats_with_shared_prefixes(model: str, prefixes: int, lines_per_prefix: int) -> list[dict]:
    salt = os.urandom(16)
    chats = [
        _chat(
            model,
            _ANSWER_TOKENS,
            system=Passage(f"prefix {prefix}", PREFIX_TOKENS).text(salt),
            user=Passage(f"question {prefix} {line}", _QUESTION_TOKENS).text(salt),
        )
        for prefix in range(prefixes)
        for line in range(lines_per_prefix)
    ]
    random.Random(0).shuffle(chats)
    return chats


def endpoint_of(body: dict) -> str:
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def batch_file(bodies: list[dict]) -> bytes:
    lines = (
        {"custom_id": str(number), "method": "POST", "url": endpoint_of(body), "body": body}
        for number, body in enumerate(bodies)
    )
    return "".join(f"{json.dumps(line)}\n" for line in lines).encode()


def _chat(model: str, output_tokens: int, **messages: str) -> dict:
    return _body(model, output_tokens, messages=[{"role": role, "content": text} for role, text in messages.items()])


def _body(model: str, output_tokens: int, **prompt: object) -> dict:
    return {"model": model, **prompt, "max_tokens": output_tokens, "temperature": 0, "ignore_eos": True}
