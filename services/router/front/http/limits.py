"""Reads a request's body, and refuses it quickly if it is past a limit."""

import codecs
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
from starlette.types import Receive

from baton.common.budget import past_limit
from baton.common.errors import RequestError
from baton.common.settings import Limits
from baton.frontend.interface import GENERATING_PATHS, POOLING_PATHS, Body, Weight

_HANDLE_FIELDS = ("kv_transfer_params", "ec_transfer_params", "disaggregated_params")
_SCHEMA_FIELDS = ("response_format", "structured_outputs", "tools", "text", "output_config")
_PART_LISTS = ("messages", "input", "content", "output")
_IMAGE_TYPES = ("image_url", "input_image", "image")
_MEDIA_FIELDS = ("image_url", "audio_url", "video_url", "input_audio", "source")
_TEXT_FIELDS = frozenset(("role", "name", "content", "type", "text"))
_LOGPROB_FIELDS = ("logprobs", "top_logprobs", "include")
_PROMPT_FIELDS = ("prompt", "tokens", "messages", "system", "input", "instructions")
_INPUT_FIELDS = (
    *("input", "inputs", "texts", "images", "messages", "query", "queries", "documents", "items"),
    *("text_1", "text_2", "data_1", "data_2"),
)
# A call with any of these, or past any of these sizes, may take the API layer more than a few milliseconds.
_HEAVY_FIELDS = (*_SCHEMA_FIELDS, "echo", "prompt_logprobs", "previous_response_id", "bad_words", "chat_template")
_LIGHT_BYTES, _LIGHT_CONTAINERS, _LIGHT_SEQUENCES = 32 << 10, 64, 8
_TINY_BYTES = 4 << 10  # this much text takes the tokenizer about 2 ms
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{},"'))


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
    raise past_limit(limits, "max_body_size", "the body's size", status=413)


def parse_json(body: bytes, limits: Limits) -> Any:
    """Parses the body of one of Baton's own routes."""
    check_shape(body, limits)
    return _decode(body, Any, "JSON")


def parse_body(body: bytes, limits: Limits, path: str = "") -> Body:
    """Strict JSON: NaN and lone surrogates are refused here, before they can reach a tokenizer or an engine."""
    containers, values = check_shape(body, limits)
    fields = _decode(body, dict[str, Any], "a JSON object")
    _check_fields(fields, limits)
    is_pooling = path in POOLING_PATHS
    sequences = _check_totals(fields, len(body), values, limits, is_pooling=is_pooling)
    if is_pooling:
        sequences = _check_inputs(fields, limits)
    is_large = len(body) > _LIGHT_BYTES or containers > _LIGHT_CONTAINERS or sequences > _LIGHT_SEQUENCES
    weight = Weight.HEAVY if is_large else _weight_of_small_call(fields, len(body), path)
    return Body(fields, hashlib.sha256(body).hexdigest()[:32], weight)


def _decode(body: bytes, kind: Any, what: str) -> Any:
    try:
        return msgspec.json.decode(body or b"{}", type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(400, f"the body is not {what}: {error}") from None


def _weight_of_small_call(fields: dict[str, Any], size: int, path: str) -> Weight:
    given = {name for name, value in fields.items() if value is not None and value is not False}
    has_all_logprobs = not (fields.get("stream") or given.isdisjoint(_LOGPROB_FIELDS))
    if has_all_logprobs or path == "/pooling" or not given.isdisjoint(_HEAVY_FIELDS):
        return Weight.HEAVY
    # A template may loop on its arguments, and some templates decode images.
    if size > _TINY_BYTES or path not in GENERATING_PATHS or "chat_template_kwargs" in given:
        return Weight.ORDINARY
    is_text = all(part.keys() <= _TEXT_FIELDS for part in _content_parts(fields))
    return Weight.TINY if is_text else Weight.ORDINARY


def check_shape(body: bytes, limits: Limits) -> tuple[int, int]:
    """Counts containers and values without building one, which could take many times the body's memory."""
    containers, commas = body.count(b"[") + body.count(b"{"), body.count(b",")
    if containers <= limits.max_json_depth and containers + commas < min(
        limits.max_json_values, limits.max_message_values
    ):
        return containers, containers + commas
    marks = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"')) & (marks != ord('"'))]
    opens, closes = (marks == ord("[")) | (marks == ord("{")), (marks == ord("]")) | (marks == ord("}"))
    # Only what could be within the limit on values is measured for depth.
    most = 2 * limits.max_json_values
    if np.cumsum(opens[:most].astype(np.int32) - closes[:most], dtype=np.int32).max(initial=0) > limits.max_json_depth:
        raise past_limit(limits, "max_json_depth", "the JSON's nesting")
    containers, values = int(np.count_nonzero(opens)), len(marks) - int(np.count_nonzero(closes))
    if values > limits.max_json_values:
        raise past_limit(limits, "max_json_values", "the number of JSON values")
    if containers > limits.max_message_values:
        raise past_limit(limits, "max_message_values", "the number of JSON values, token ids aside,")
    return containers, values


def _check_fields(fields: dict[str, Any], limits: Limits) -> None:
    """A field of the wrong type passes here, and gets its error from the API's own schema."""
    for name in _HANDLE_FIELDS:
        if fields.get(name) is not None:
            raise RequestError(400, f"a client cannot send {name}: Baton moves KV itself", param=name)
    if len(_prompts(fields.get("prompt"))) > limits.max_prompts:
        raise past_limit(limits, "max_prompts", "the number of prompts", param="prompt")
    if _number(fields.get("n")) > limits.max_n:
        raise past_limit(limits, "max_n", "n", param="n")
    for name in ("stop", "stop_sequences"):
        stops = fields[name] if isinstance(fields.get(name), list) else [fields.get(name)]
        if len(stops) > limits.max_stop_strings:
            raise past_limit(limits, "max_stop_strings", "the number of stop strings", param=name)
        if any(isinstance(stop, str) and len(stop) > limits.max_stop_length for stop in stops):
            raise past_limit(limits, "max_stop_length", "a stop string's length", param=name)
    for name in _SCHEMA_FIELDS:
        if name in fields and len(msgspec.json.encode(fields[name])) > limits.max_schema_size:
            raise past_limit(limits, "max_schema_size", f"the size of {name}", param=name)
    images = sum(part.get("type") in _IMAGE_TYPES or "image_url" in part for part in _content_parts(fields))
    if images > limits.max_images:
        raise past_limit(limits, "max_images", "the number of images")


def _check_totals(fields: dict[str, Any], size: int, values: int, limits: Limits, *, is_pooling: bool) -> int:
    """Checks the limits that span several fields, and returns the number of sequences."""
    prompts = _prompts(fields.get("input") if is_pooling else fields.get("prompt") or fields.get("tokens"))
    if values - sum(len(each) for each in prompts if isinstance(each, list)) > limits.max_message_values:
        raise past_limit(limits, "max_message_values", "the number of JSON values, token ids aside,")
    if size > limits.max_text_size:
        media_size = sum(map(_inline_media_size, _content_parts(fields)))
        if size - media_size > limits.max_text_size:
            raise past_limit(limits, "max_text_size", "the body's size, images aside,", status=413)
    if is_pooling:
        return len(prompts)
    sequences = len(prompts) * int(max(1, _number(fields.get("n"))))
    if sequences > limits.max_sequences:
        raise past_limit(limits, "max_sequences", "the number of prompts times n", param="n")
    if size * sequences > limits.max_params_size:
        params = {name: value for name, value in fields.items() if name not in _PROMPT_FIELDS}
        if len(msgspec.json.encode(params)) * sequences > limits.max_params_size:
            raise past_limit(limits, "max_params_size", "the size of the parameters, times prompts and n,")
    return sequences


def _check_inputs(fields: dict[str, Any], limits: Limits) -> int:
    """Checks a pooling call's inputs, and returns their number. A query counts once for each of its documents."""
    batches = {name: _prompts(fields[name]) for name in _INPUT_FIELDS if name in fields}
    if (count := max(map(len, batches.values()), default=1)) > limits.max_inputs:
        raise past_limit(limits, "max_inputs", "the number of inputs")
    repeated = [value for name, value in fields.items() if len(batches.get(name, ())) < count]
    if count > 1 and len(msgspec.json.encode(repeated)) * count > limits.max_text_size:
        raise past_limit(limits, "max_text_size", "the size of the query and parameters, times the inputs,", status=413)
    return count


def _prompts(value: Any) -> list[Any]:
    """A list of token ids is one prompt, and any other list is a batch."""
    return value if isinstance(value, list) and value and not isinstance(value[0], int) else [value]


def _inline_media_size(part: dict[str, Any]) -> int:
    if "text" in part or "role" in part:
        return 0
    media = next((part[name] for name in _MEDIA_FIELDS if name in part), None)
    data = media.get("url") or media.get("data") if isinstance(media, dict) else media
    return len(data) if isinstance(data, str) else 0


def _number(value: Any) -> float:
    """The API's schema takes "4" and 4.0 for 4."""
    try:
        return value if isinstance(value, int) else float(value)
    except (TypeError, ValueError):
        return 0


def _content_parts(parent: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields every message in a body, and every part of one. A route ignores the others' fields, so all are read."""
    for name in _PART_LISTS:
        items = parent.get(name)
        for item in items if isinstance(items, list) else ():
            if isinstance(item, dict):
                yield item
                yield from _content_parts(item)
