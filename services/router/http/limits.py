"""Reads a request's body, and refuses it quickly if it is past a limit."""

import codecs
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
from starlette.types import Receive

from baton.common.errors import RequestError
from baton.common.settings import Limits

_HANDLE_FIELDS = ("kv_transfer_params", "ec_transfer_params", "disaggregated_params")
_SCHEMA_FIELDS = ("response_format", "structured_outputs", "tools", "text", "output_config")
_IMAGE_TYPES = ("image_url", "input_image", "image")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{},"'))


def _past(flag: str, limit: int, what: str, *, status: int = 400, param: str | None = None) -> RequestError:
    return RequestError(status, f"{what} is past the limit: --{flag} is {limit}", param=param)


async def read_body(receive: Receive, headers: Mapping[bytes, bytes], limits: Limits) -> bytes:
    parts: list[bytes] = []
    declared, size = headers.get(b"content-length", b"0"), 0
    while max(size, int(declared) if declared.isdigit() else 0) <= limits.max_body_size:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise RequestError(499, "the client went away")
        parts.append(message.get("body", b""))
        size += len(parts[-1])
        if size <= limits.max_body_size and not message.get("more_body"):
            return b"".join(parts).removeprefix(codecs.BOM_UTF8)
    raise _past("max-body-size", limits.max_body_size, "the body's size", status=413)


def parse_body(body: bytes, limits: Limits) -> dict[str, Any]:
    """Strict JSON: NaN and lone surrogates are refused here, before they can reach a tokenizer or an engine."""
    _check_shape(body, limits)
    try:
        fields = msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(400, f"the body is not a JSON object: {error}") from None
    _check_fields(fields, limits)
    return fields


def _check_shape(body: bytes, limits: Limits) -> None:
    """Measures nesting and count without building a value, which could take many times the body's memory."""
    if body.count(b"[") + body.count(b"{") <= limits.max_json_depth and body.count(b",") < limits.max_json_values:
        return
    marks = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"')) & (marks != ord('"'))]
    opens, closes = (marks == ord("[")) | (marks == ord("{")), (marks == ord("]")) | (marks == ord("}"))
    # Only what could be within the limit on values is measured for depth.
    most = 2 * limits.max_json_values
    if np.cumsum(opens[:most].astype(np.int32) - closes[:most], dtype=np.int32).max(initial=0) > limits.max_json_depth:
        raise _past("max-json-depth", limits.max_json_depth, "the JSON's nesting")
    if len(marks) - np.count_nonzero(closes) > limits.max_json_values:
        raise _past("max-json-values", limits.max_json_values, "the number of JSON values")


def _check_fields(fields: dict[str, Any], limits: Limits) -> None:
    """A field of the wrong type passes here, and gets its error from the API's own schema."""
    for name in _HANDLE_FIELDS:
        if fields.get(name) is not None:
            raise RequestError(400, f"a client cannot send {name}: Baton moves KV itself", param=name)
    prompt = fields.get("prompt")
    if isinstance(prompt, list) and len(prompt) > limits.max_prompts and not isinstance(prompt[0], int):
        raise _past("max-prompts", limits.max_prompts, "the number of prompts", param="prompt")
    if _number(fields.get("n")) > limits.max_n:
        raise _past("max-n", limits.max_n, "n", param="n")
    for name in ("stop", "stop_sequences"):
        stops = fields[name] if isinstance(fields.get(name), list) else [fields.get(name)]
        if len(stops) > limits.max_stop_strings:
            raise _past("max-stop-strings", limits.max_stop_strings, "the number of stop strings", param=name)
        if any(isinstance(stop, str) and len(stop) > limits.max_stop_length for stop in stops):
            raise _past("max-stop-length", limits.max_stop_length, "a stop string's length", param=name)
    for name in _SCHEMA_FIELDS:
        if name in fields and len(msgspec.json.encode(fields[name])) > limits.max_schema_size:
            raise _past("max-schema-size", limits.max_schema_size, f"the size of {name}", param=name)
    parts = _content_parts(fields.get("messages") or fields.get("input"))
    if sum(part.get("type") in _IMAGE_TYPES or "image_url" in part for part in parts) > limits.max_images:
        raise _past("max-images", limits.max_images, "the number of images")


def _number(value: Any) -> float:
    """The API's schema takes "4" and 4.0 for 4."""
    try:
        return value if isinstance(value, int) else float(value)
    except (TypeError, ValueError):
        return 0


def _content_parts(items: Any) -> Iterator[dict[str, Any]]:
    for item in items if isinstance(items, list) else ():
        if isinstance(item, dict):
            yield item
            yield from _content_parts(item.get("content"))
