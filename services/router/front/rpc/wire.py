"""Counts a message's values before it is parsed. Two bytes on the wire can be fifty in memory."""

from typing import Any

import numpy as np

from baton.common.budget import past_limit
from baton.common.errors import RequestError
from baton.common.settings import Limits

_VARINT, _DELIMITED = 0, 2
_ESCAPE_BYTES = 5  # what a control character may gain in JSON
_FIXED_BYTES = {1: 8, 5: 4}


def check_counts(data: bytes, descriptor: Any, limits: Limits) -> None:
    fields = numbers = 0
    json_size = len(data)
    messages = [(memoryview(data), descriptor)]
    while messages:
        view, descriptor = messages.pop()
        at = 0
        while at < len(view):
            fields += 1
            if fields > limits.max_message_values:
                raise past_limit(limits, "max_message_values", "the number of values")
            tag, at = _varint(view, at)
            if tag & 7 == _VARINT:
                at = _varint(view, at)[1]
            elif tag & 7 == _DELIMITED:
                length, start = _varint(view, at)
                at, field = start + length, descriptor.fields_by_number.get(tag >> 3 & 0x1FFFFFFF)
                if field and field.message_type:
                    messages.append((view[start:at], field.message_type))
                elif field and field.type == field.TYPE_STRING:
                    json_size += _ESCAPE_BYTES * int(np.count_nonzero(np.frombuffer(view[start:at], np.uint8) < 0x20))
                elif field:
                    numbers += int(np.count_nonzero(np.frombuffer(view[start:at], np.uint8) < 0x80))
            elif tag & 7 in _FIXED_BYTES:
                at += _FIXED_BYTES[tag & 7]
            else:
                raise RequestError(400, "the message is malformed")
    if json_size > limits.max_body_size:
        raise past_limit(limits, "max_body_size", "the message's size as JSON", status=413)
    if numbers > limits.max_json_values:
        raise past_limit(limits, "max_json_values", "the number of token ids")


def _varint(view: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(view[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise RequestError(400, "the message is malformed")
