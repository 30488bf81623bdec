"""Converts a response's input to the form of OpenAI's `input_items`. Loads without vLLM."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

Item = dict[str, Any]

_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "function_call_output": "fco"}


def listed(items: Iterable[Item], response_id: str) -> list[Item]:
    """Fills in the fields that a client may leave out. Each item gets a unique id, since paging goes by ids."""
    by_id: dict[str, Item] = {}
    for position, given in enumerate(items):
        item = {"type": "message", "status": "completed"} | given
        if item["type"] == "message":
            item["content"] = _parts(item.get("content") or "", item.get("role"))
        if not item.get("id") or item["id"] in by_id:
            name = hashlib.sha256(f"{response_id} {position}".encode()).hexdigest()[:32]
            item["id"] = f"{_ID_PREFIXES.get(item['type'], 'item')}_{name}"
        by_id[item["id"]] = item
    return list(by_id.values())


def _parts(content: str | list[Item], role: str | None) -> list[Item]:
    parts = [{"type": "input_text", "text": content}] if isinstance(content, str) else content
    if role != "assistant":
        return parts
    return [{"annotations": []} | part | {"type": "output_text"} if "text" in part else part for part in parts]


def from_chat(messages: list[Item], response: Item) -> Iterator[Item]:
    for message in messages[bool(response.get("instructions")) :]:
        if message.get("role") == "tool":
            yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
            continue
        if reasoning := message.get("reasoning"):
            yield _reasoning(reasoning)
        if message.get("content") is not None:
            yield {"role": message.get("role"), "content": message["content"]}
        for call in message.get("tool_calls") or ():
            yield _call(call["id"], call["function"]["name"], call["function"]["arguments"])


def from_harmony(messages: list[Item], response: Item) -> Iterator[Item]:
    """Harmony's messages end with the response's own, and have no ids of calls."""
    end = len(messages)
    calls: dict[str | None, str] = {}
    while end > len(messages) - len(response["output"]) and messages[end - 1]["role"] == "assistant":
        end -= 1
    for position, message in enumerate(messages[:end]):
        text = "".join(part.get("text", "") for part in message["content"])
        if message["role"] == "tool":
            yield {"type": "function_call_output", "call_id": calls.get(message.get("name"), ""), "output": text}
        elif message["role"] == "assistant" and (recipient := message.get("recipient")):
            calls[recipient] = f"call_{position}"
            yield _call(calls[recipient], recipient.removeprefix("functions."), text)
        elif message.get("channel") == "analysis":
            yield _reasoning(text)
        elif text:
            yield {"role": message["role"], "content": text}


def _reasoning(text: str) -> Item:
    return {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}


def _call(call_id: str, name: str, arguments: Any) -> Item:
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()  # vLLM parses in place
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": text}
