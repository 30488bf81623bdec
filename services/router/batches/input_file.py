"""Checks a batch's input, and orders its lines so that those with a shared prefix are together. All of it blocks."""

import bisect
import codecs
import contextlib
import hashlib
import operator
import os
import re
import zlib
from array import array
from collections.abc import Container, Iterator
from typing import IO, NamedTuple

import msgspec
from msgspec import Raw

from baton.common.sizes import format_size
from baton.router.batches.records import Problem

MAX_LINES = 50_000
MAX_FILE_BYTES = 200 << 20
MAX_CUSTOM_ID_LENGTH = 512

_MAX_LINES_WITH_BLANKS = 10 * MAX_LINES
_MAX_MODELS = 256
_MAX_FIELD_BYTES = 8192
_CHUNK_BYTES = 128  # prompts are compared by a checksum for each chunk, which takes a 32nd of the memory
_WORTH_WAITING_CHUNKS = 4  # about 128 tokens. It is quicker to compute a shorter prefix again than to wait for it
_CUSTOM_ID = re.compile(rb'"custom_id"\s*:\s*("(?:[^"\\]|\\.)*+")')
# Python's and JavaScript's own JSON writers produce these, from an empty cell or from text that was cut in an emoji.
_NOT_FINITE, _SURROGATE = re.compile(rb"NaN|Infinity"), re.compile(rb"\\u[dD][89a-fA-F]")
_ABSENT = Raw()


class BadFile(Exception):
    def __init__(self, code: str, message: str, line: int | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.problem = Problem(code, message, line, param)


class Line(msgspec.Struct, gc=False):
    number: int  # from 1, as an editor counts
    offset: int
    size: int
    model: str | None = None  # as in `Plan.models`, if it is there
    leader: int | None = None  # the number of the line that computes its shared prefix
    own_bytes: int = 0  # of its prompt, after what an earlier line has too


class Plan(NamedTuple):
    lines: list[Line]  # those without an answer, in the order in which to run them
    total: int
    models: list[str]  # the first line's first; "" stands for none


class Request(NamedTuple):
    custom_id: str | None
    body: bytes = b""
    mistake: str | None = None  # why it cannot run


class _Envelope(msgspec.Struct):
    """Nothing is built of a value that stays raw, so no line can take many times its own size in memory."""

    custom_id: Raw = _ABSENT
    method: Raw = _ABSENT
    url: Raw = _ABSENT
    body: Raw = _ABSENT


class _Prompt(msgspec.Struct):
    """The fields that shape a prompt, in the order in which they do."""

    model: Raw = _ABSENT
    lora: Raw = _ABSENT
    cache_salt: Raw = _ABSENT
    tools: Raw = _ABSENT
    system: Raw = _ABSENT
    instructions: Raw = _ABSENT
    messages: Raw = _ABSENT
    prompt: Raw = _ABSENT
    input: Raw = _ABSENT


class InputFile:
    def __init__(self, file: IO[bytes], endpoint: str, max_line_bytes: int) -> None:
        self._file = file
        self._endpoint = endpoint
        self._max_line_bytes = max_line_bytes

    def plan(self, answered: Container[int]) -> Plan:
        """Raises BadFile if the batch as a whole cannot run."""
        keyed: list[tuple[bytes, Line]] = []
        models: dict[str, str] = {}  # so that all lines of a model share one string
        numbers: dict[bytes, int] = {}
        total = 0
        for total, (line, text) in enumerate(self._lines(), 1):
            if total > MAX_LINES:
                raise BadFile("too_many_tasks", f"A batch has at most {MAX_LINES:,} requests.", line.number)
            request = self._parse(line, text)
            if (
                request.custom_id
                and (first := numbers.setdefault(digest(request.custom_id), line.number)) < line.number
            ):
                message = f"Line {line.number} repeats the custom_id of line {first}."
                raise BadFile("duplicate_custom_id", message, line.number, "custom_id")
            prompt = _prompt(request.body)
            if not request.mistake:
                name = _text(prompt.model) or ""
                line.model = models.setdefault(name, name) if len(models) < _MAX_MODELS else models.get(name)
            if line.number not in answered:
                key = b"" if self._endpoint == "/v1/embeddings" else _checksums(prompt)
                # One sort of all the lines would hold the interpreter's lock, and so stall the streams.
                bisect.insort(keyed, (key, line), key=operator.itemgetter(0))
        if not total:
            raise BadFile("empty_file", "The file has no requests.")
        _find_leaders(keyed)
        return Plan([line for _, line in keyed], total, list(models))

    def read(self, line: Line) -> Request:
        return self._parse(line, os.pread(self._file.fileno(), min(line.size, self._max_line_bytes), line.offset))

    def _lines(self) -> Iterator[tuple[Line, bytes]]:
        """Yields each line that is not blank, with as much of its text as a line may have."""
        offset = 0
        for number in range(1, _MAX_LINES_WITH_BLANKS + 1):
            if not (text := self._file.readline(self._max_line_bytes)):
                return
            size, last = len(text), text
            while last and not last.endswith(b"\n"):
                size += len(last := self._file.readline(1 << 20))
            if text.removeprefix(codecs.BOM_UTF8).strip() or size > len(text):
                yield Line(number, offset, size), text
            offset += size
        raise BadFile("too_many_tasks", f"The file has over {_MAX_LINES_WITH_BLANKS:,} lines, most of them blank.")

    def _parse(self, line: Line, text: bytes) -> Request:
        text = text.removeprefix(codecs.BOM_UTF8)  # on any line, since files get joined
        if line.size > self._max_line_bytes and text.lstrip().startswith(b"{"):
            return _unreadable(line, text, f"is over --max-body-size, {format_size(self._max_line_bytes)}")
        try:
            envelope = msgspec.json.decode(text, type=_Envelope)
        except RecursionError:
            return _unreadable(line, text, "is nested too deeply")
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            if _has_only_bad_values(text):
                return _unreadable(line, text, "has NaN, Infinity or half of a surrogate pair")
            message = f"Line {line.number} is not a JSON object ({error}). A batch needs one on each line, in UTF-8."
            raise BadFile("invalid_json_line", message, line.number) from None
        custom_id, body = _custom_id(envelope.custom_id), bytes(envelope.body)
        if not custom_id:
            mistake = f"needs a custom_id that is a string of 1 to {MAX_CUSTOM_ID_LENGTH} characters"
        elif envelope.method and (_text(envelope.method) or "").upper() != "POST":
            mistake = "has a method other than POST"
        elif envelope.url and _text(envelope.url) != self._endpoint:
            mistake = f"has a url other than the batch's endpoint, {self._endpoint}"
        elif not body.startswith(b"{"):
            mistake = "needs a body that is a JSON object"
        else:
            return Request(custom_id, body)
        return Request(custom_id, mistake=f"Line {line.number} {mistake}.")


def digest(custom_id: str) -> bytes:
    return hashlib.blake2b(custom_id.encode(), digest_size=16).digest()


def _has_only_bad_values(text: bytes) -> bool:
    try:
        msgspec.json.decode(_SURROGATE.sub(rb"\\u00", _NOT_FINITE.sub(b"0", text)), type=_Envelope)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return False
    return True


def _unreadable(line: Line, text: bytes, why: str) -> Request:
    found = _CUSTOM_ID.search(text, 0, _MAX_FIELD_BYTES)
    return Request(_custom_id(found[1]) if found else None, mistake=f"Line {line.number} {why}.")


def _custom_id(value: Raw | bytes) -> str | None:
    text = _text(value)
    return text if text and len(text) <= MAX_CUSTOM_ID_LENGTH else None


def _text(value: Raw | bytes) -> str | None:
    if len(value) <= _MAX_FIELD_BYTES:
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.json.decode(value, type=str)
    return None


def _prompt(body: bytes) -> _Prompt:
    try:
        return msgspec.json.decode(body, type=_Prompt)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):  # the line gets its error when it runs
        return _Prompt()


def _checksums(prompt: _Prompt) -> bytes:
    text = b"".join(msgspec.structs.astuple(prompt))
    ends = range(_CHUNK_BYTES, len(text) + 1, _CHUNK_BYTES)
    return array("I", (zlib.crc32(text[end - _CHUNK_BYTES : end]) for end in ends)).tobytes()


def _find_leaders(keyed: list[tuple[bytes, Line]]) -> None:
    """A line's leader is the first line in the order that has all of the prefix that it shares with earlier ones."""
    firsts: list[tuple[int, Line]] = []  # along the last prompt: a chunk, and the first line that had it
    previous = memoryview(b"").cast("I")
    for key, line in keyed:
        chunks = memoryview(key).cast("I")
        differing = (index for index, pair in enumerate(zip(previous, chunks, strict=False)) if pair[0] != pair[1])
        shared = next(differing, min(len(previous), len(chunks)))
        while firsts and firsts[-1][0] >= shared:
            firsts.pop()
        if firsts:
            start, first = firsts[-1]
            line.leader = first.number if shared - start >= _WORTH_WAITING_CHUNKS else first.leader
        line.own_bytes = line.size - shared * _CHUNK_BYTES
        firsts.append((shared, line))
        previous = chunks
