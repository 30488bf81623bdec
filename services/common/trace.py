"""Reads request traces in Mooncake's format: one JSON object a line."""

import codecs
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec

BLOCK_TOKENS = 512


class TraceError(ValueError):
    """The trace cannot be used. The message names the file, the line and the cause."""


@dataclass(frozen=True, slots=True)
class TraceRequest:
    arrival_seconds: float
    input_tokens: int
    output_tokens: int
    # One id per BLOCK_TOKENS of the prompt. Equal leading ids mean a shared prefix.
    hash_ids: tuple[int, ...]


class _Line(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0)]
    input_length: Annotated[int, msgspec.Meta(ge=1)]
    output_length: Annotated[int, msgspec.Meta(ge=1)]
    hash_ids: tuple[int, ...]


def read_trace(path: Path) -> list[TraceRequest]:
    """Returns the trace's requests in order of arrival."""
    try:
        content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise TraceError(f"{path}: {error.strerror}") from error
    requests = []
    for number, line in enumerate(content.splitlines(), start=1):
        if not line.strip():
            continue
        try:
            requests.append(_parse(line))
        except ValueError as error:
            raise TraceError(f"{path}, line {number}: {error}") from error
    if not requests:
        raise TraceError(f"{path}: the trace holds no requests")
    return sorted(requests, key=lambda request: request.arrival_seconds)


def _parse(line: bytes) -> TraceRequest:
    fields = msgspec.json.decode(line, type=_Line)
    blocks = -(-fields.input_length // BLOCK_TOKENS)
    if len(fields.hash_ids) != blocks:
        raise ValueError(
            f"{fields.input_length} input tokens need {blocks} hash_ids, "
            f"one per {BLOCK_TOKENS} tokens, but there are {len(fields.hash_ids)}"
        )
    return TraceRequest(fields.timestamp / 1000, fields.input_length, fields.output_length, fields.hash_ids)
