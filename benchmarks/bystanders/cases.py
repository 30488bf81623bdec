"""Requests at the default limits: real ones, valid ones alone and in pairs, and junk in every field."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from baton.common.settings import Limits
from baton.v1 import inference_pb2 as pb
from harness.scripted import MODEL

WINDOW, AGENT_TOKENS = 262_144, 200_000
LIMITS = Limits()
VALUES, TEXT, SCHEMA = LIMITS.max_message_values - 2000, LIMITS.max_text_size - 300_000, LIMITS.max_schema_size - 1000
HELLO = {"role": "user", "content": "Hello"}
BASES: dict[str, dict[str, Any]] = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 2},
    "/v1/chat/completions": {"messages": [HELLO], "max_tokens": 2},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 2},
    "/v1/messages": {"model": MODEL, "messages": [HELLO], "max_tokens": 2},
    "/v1/messages/count_tokens": {"model": MODEL, "messages": [HELLO]},
    "/tokenize": {"prompt": "Hello"},
    "/detokenize": {"tokens": [1000]},
}


@dataclass(frozen=True)
class Case:
    name: str
    path: str  # "gRPC" for InferenceService.Complete
    body: Any


def _words(tokens: int) -> str:
    return "".join(random.Random(tokens).choices([" the", " file", " test", " runs", " with", " error"], k=tokens))


def _schema(size: int) -> dict[str, Any]:
    return {"type": "object", "properties": {f"p{index:05}": {"type": "string"} for index in range(size // 28)}}


def agents() -> Iterator[Case]:
    """A long run of tool calls, on each API. These must be served."""
    turns, schema = 400, _schema(2000)
    result, names = _words(AGENT_TOKENS // turns), [f"tool{index}" for index in range(40)]
    chat, items, blocks = [HELLO], [HELLO], [HELLO]
    for call in map("call_{}".format, range(turns)):
        function = {"name": "tool0", "arguments": '{"p00000": "x"}'}
        chat.append(
            {
                "role": "assistant",
                "content": "Next.",
                "tool_calls": [{"id": call, "type": "function", "function": function}],
            }
        )
        chat.append({"role": "tool", "tool_call_id": call, "content": result})
        items.append({"type": "function_call", "call_id": call, **function})
        items.append({"type": "function_call_output", "call_id": call, "output": result})
        blocks.append(
            {"role": "assistant", "content": [{"type": "tool_use", "id": call, "name": "tool0", "input": {}}]}
        )
        blocks.append({"role": "user", "content": [{"type": "tool_result", "tool_use_id": call, "content": result}]})
    tools = [{"name": name, "parameters": schema} for name in names]
    bodies = {
        "/v1/chat/completions": {"messages": chat, "tools": [{"type": "function", "function": each} for each in tools]},
        "/v1/responses": {"input": items, "tools": [{"type": "function", **each} for each in tools]},
        "/v1/messages": {"messages": blocks, "tools": [{"name": name, "input_schema": schema} for name in names]},
        "/v1/completions": {"prompt": _words(AGENT_TOKENS)},
    }
    for (path, body), stream in itertools.product(bodies.items(), (False, True)):
        yield Case(f"agent, stream={stream}", path, BASES[path] | body | {"stream": stream})


def long_prompts() -> Iterator[Case]:
    """Large, but well inside the limits."""
    for _ in range(5):
        yield Case("100,000 tokens", "/v1/completions", {"prompt": _words(100_000), "max_tokens": 2})
        grammar = {"structured_outputs": {"json": _schema(100 << 10)}}
        yield Case("a schema of 100 KB", "/v1/completions", {"prompt": "Hello", "max_tokens": 2, **grammar})


def _valid_parts() -> dict[str, dict[str, dict[str, Any]]]:
    rows, text = LIMITS.max_logprob_values // 21 - 10, _words(WINDOW - 10_000)
    many = [HELLO, {"role": "assistant", "content": "Hi"}] * (VALUES // 6)
    sampling = {
        "n": {"n": LIMITS.max_n},
        "stream": {"stream": True},
        "long output": {"max_tokens": rows},
        "stop": {"stop": [f"{index:03}" + "s" * (LIMITS.max_stop_length - 3) for index in range(64)]},
        "allowed tokens": {"allowed_token_ids": list(range(49_000))},
        "schema": {"structured_outputs": {"json": _schema(SCHEMA)}},
        "prompt logprobs": {"prompt_logprobs": 20},
        "truncate": {"truncate_prompt_tokens": rows},
        "token ids": {"return_token_ids": True},
    }
    tool = {"name": "tool", "parameters": _schema(SCHEMA)}
    return {
        "/v1/completions": sampling | {
            "window of text": {"prompt": text},
            "most text": {"prompt": "a b " * (TEXT // 4)},
            "most prompts": {"prompt": [_words(TEXT // 256 // 5)] * LIMITS.max_prompts},
            "most ids": {"prompt": [[1000] * (LIMITS.max_json_values // 256 - 10)] * LIMITS.max_prompts},
            "short prompts": {"prompt": ["Hello"] * (LIMITS.max_sequences // LIMITS.max_n)},
            "echo": {"prompt": [1000] * rows, "echo": True, "logprobs": 20},
            "logprobs": {"logprobs": 20},
        },
        "/v1/chat/completions": sampling | {
            "window of text": {"messages": [{"role": "user", "content": text}]},
            "most messages": {"messages": many},
            "tools": {"tools": [{"type": "function", "function": tool}], "tool_choice": "required"},
            "logprobs": {"logprobs": True, "top_logprobs": 20},
        },
        "/v1/responses": {
            "stream": {"stream": True},
            "window of text": {"input": text},
            "most messages": {"input": many},
            "long output": {"max_output_tokens": rows},
            "tools": {"tools": [{"type": "function", **tool}]},
            "logprobs": {"include": ["message.output_text.logprobs"], "top_logprobs": 20},
        },
        "/v1/messages": {"stream": {"stream": True}, "most messages": {"messages": many}, "system": {"system": text}},
        "/v1/messages/count_tokens": {"most messages": {"messages": many}, "system": {"system": text}},
        "/tokenize": {"window of text": {"prompt": text}, "strings": {"return_token_strs": True}},
        "/detokenize": {"most ids": {"tokens": [1000] * (LIMITS.max_json_values - 10)}},
    }  # fmt: skip


def valid(together: int) -> Iterator[Case]:
    for path, parts in _valid_parts().items():
        for names in itertools.combinations(parts, together):
            fields = {field: value for name in names for field, value in parts[name].items()}
            if len(fields) == sum(len(parts[name]) for name in names):
                yield Case(" + ".join(names), path, BASES[path] | fields)


def junk(fields_by_path: dict[str, list[str]]) -> Iterator[Case]:
    """Large, and small enough for the limit on schemas."""
    for size, values in ((LIMITS.max_params_size - 1000, VALUES), (SCHEMA, SCHEMA // 12)):
        shapes = {
            "text": "a b " * (size // 4),
            "numbers": list(range(values)),
            "strings": ["a"] * values,
            "objects": [{"x": 1}] * (values // 2),
            "keys": {str(index): 1 for index in range(values)},
            "keys in a message": [HELLO | {str(index): 1 for index in range(values)}],
            "parts in a message": [{"role": "user", "content": [{"x": 1}] * (values // 2)}],
        }
        for path, fields in fields_by_path.items():
            for field, (shape, value) in itertools.product(fields, shapes.items()):
                yield Case(f"{field} = {values} {shape}", path, BASES[path] | {field: value})


def over_grpc() -> Iterator[Case]:
    rows, size = LIMITS.max_logprob_values // 21 - 10, LIMITS.max_body_size - 1000
    prompts = {
        "hello": pb.Prompt(text="Hello"),
        "window of text": pb.Prompt(text=_words(WINDOW - 10_000)),
        "most text": pb.Prompt(text="\1" * size),
        "window of ids": pb.Prompt(token_ids={"ids": [1000] * (WINDOW - 10_000)}),
        "most ids": pb.Prompt(token_ids={"ids": [1] * size}),
        "most messages": pb.Prompt(chat={"messages": [HELLO] * (VALUES // 3)}),
        "empty messages": pb.Prompt(chat=pb.Chat.FromString(b"\n\0" * 2_000_000)),
    }
    samplings: dict[str, dict[str, Any]] = {
        "defaults": {},
        "n": {"n": LIMITS.max_n},
        "logprobs": {"logprobs": 20, "max_tokens": rows},
        "stop ids": {"stop_token_ids": [1] * VALUES},
        "extra keys": {"extra_json": "{" + ",".join(f'"{index}":1' for index in range(VALUES)) + "}"},
    }
    for (name, prompt), (other, sampling) in itertools.product(prompts.items(), samplings.items()):
        request = pb.CompleteRequest(prompt=prompt, sampling={"max_tokens": 2} | sampling)
        yield Case(f"{name} + {other}", "gRPC", request)
