"""Reads request traces: Mooncake's JSON, Azure's CSV, and agent conversations."""

import lzma
import statistics
import tarfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from baton.common.trace_csv import CsvMistake, read_rows

TRACE_HELP = "requests as Mooncake's JSON or Azure's CSV, or a folder or tar archive of agent conversations"
BLOCK_TOKENS = 512
# People leave a conversation for hours. A replay waits no longer than this.
MAX_THINK_SECONDS = 60.0
MAX_BYTES = 2 << 30
MAX_TOKENS = 1 << 24

T = TypeVar("T")
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
_Tokens = Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)]
_TokensOrNone = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]


class TraceError(ValueError):
    """The trace cannot be used. The message names the file, the line and the cause."""


@dataclass(frozen=True, slots=True)
class TraceRequest:
    arrival_seconds: float  # for a conversation's later turn, as if replies took no time
    input_tokens: int
    output_tokens: int
    # One id for each `block_tokens` of the prompt, as far as they are known. Equal leading ids mean a shared prefix.
    hash_ids: tuple[int, ...] = ()
    block_tokens: int = BLOCK_TOKENS
    scope: int = 0  # ids of different scopes have nothing to do with each other
    conversation: int | None = None  # its turns are sent in order, each a think time after the reply before


class _Line(msgspec.Struct):
    timestamp: _Seconds
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: tuple[int, ...] | None = None


class _Turn(msgspec.Struct):
    """One turn of a conversation, or a subagent, which has only `requests`."""

    input_tokens: _TokensOrNone = msgspec.field(name="in", default=0)
    out: _TokensOrNone = 0
    hash_ids: tuple[int, ...] = ()
    think_time: _Seconds | None = None
    requests: "list[_Turn] | None" = None


class _Conversation(msgspec.Struct):
    requests: list[_Turn]
    block_size: _Tokens = 64


def read_trace(path: Path, conversations: int | None = None) -> list[TraceRequest]:
    """The requests in order of arrival. A folder or a tar archive holds a conversation in each JSON file."""
    try:
        if path.is_dir() or (path.is_file() and ".tar" in path.suffixes) or path.suffix == ".tgz":
            files = list(_files(path))[:conversations]
            requests = _of_conversations([_named(f"{path}, {name}", _conversation, text) for name, text in files])
        else:
            requests = _of_text(str(path), _named(str(path), _text, path.read_bytes()))
    except (OSError, tarfile.TarError, lzma.LZMAError, EOFError) as error:
        raise TraceError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    if not requests:
        raise TraceError(f"{path}: the trace holds no requests")
    return sorted(requests, key=lambda request: request.arrival_seconds)


def _files(path: Path) -> Iterator[tuple[str, bytes]]:
    def is_wanted(name: str) -> bool:
        return name.endswith(".json") and not Path(name).name.startswith(".")

    if path.is_dir():
        yield from ((file.name, file.read_bytes()) for file in sorted(path.rglob("*")) if is_wanted(file.name))
        return
    contents, size = {}, 0
    with tarfile.open(path) as archive:
        for member in archive:
            if (size := size + member.size) > MAX_BYTES:
                raise TraceError(f"{path}: it unpacks to more than {MAX_BYTES >> 30} GB")
            if member.isfile() and is_wanted(member.name) and (file := archive.extractfile(member)):
                contents[member.name] = file.read()
    yield from sorted(contents.items())


def _named(place: str, parse: Callable[[Any], T], content: Any) -> T:
    try:
        return parse(content)
    except (ValueError, RecursionError) as error:
        raise TraceError(f"{place}: {error}") from error


def _text(content: bytes) -> str:
    return content.decode("utf-8-sig")


def _of_text(name: str, text: str) -> list[TraceRequest]:
    lines = [(number, line) for number, line in enumerate(text.splitlines(), start=1) if line.strip()]
    if not lines:
        return []
    first = lines[0][1].strip()
    if first.startswith("["):
        items = enumerate(_named(name, msgspec.json.decode, text), start=1)
        return [_named(f"{name}, item {number}", _of_object, item) for number, item in items]
    if not first.startswith("{"):
        return _of_csv(name, text)
    if '"requests"' in text:
        return _of_conversations([_named(name, _conversation, text.encode())])
    return [_named(f"{name}, line {n}", lambda line: _of_object(msgspec.json.decode(line)), line) for n, line in lines]


def _of_object(fields: Any) -> TraceRequest:
    line = msgspec.convert(fields, _Line, strict=False)
    blocks = -(-line.input_length // BLOCK_TOKENS)
    if line.hash_ids and len(line.hash_ids) != blocks:
        raise ValueError(
            f"{line.input_length} input tokens need {blocks} hash_ids, "
            f"one per {BLOCK_TOKENS} tokens, but there are {len(line.hash_ids)}"
        )
    return TraceRequest(line.timestamp / 1000, line.input_length, line.output_length, line.hash_ids or ())


def _of_csv(name: str, text: str) -> list[TraceRequest]:
    try:
        rows = read_rows(text, MAX_TOKENS)
    except CsvMistake as error:
        raise TraceError(f"{name}, {error}") from None
    if rows is None:
        raise TraceError(f"{name}: it is not JSON, nor CSV with the columns TIMESTAMP, ContextTokens, GeneratedTokens")
    return [TraceRequest(seconds, max(1, context), max(1, generated)) for seconds, context, generated in rows]


def _conversation(content: bytes) -> _Conversation:
    return msgspec.json.decode(_text(content), type=_Conversation, strict=False)


def _of_conversations(files: list[_Conversation]) -> list[TraceRequest]:
    """Each conversation has its own clock, so their starts are spread evenly over the length of a typical one."""
    chains: list[list[TraceRequest]] = []

    def follow(turns: Iterable[_Turn], seconds: float, scope: int, block_size: int) -> float:
        chain: list[TraceRequest] = []
        chains.append(chain)
        number = len(chains) - 1
        for turn in turns:
            if turn.requests is not None:
                follow(turn.requests, seconds, scope, block_size)
            elif turn.input_tokens:
                seconds += min(turn.think_time or 0.0, MAX_THINK_SECONDS) if chain else 0.0
                ids = turn.hash_ids[: -(-turn.input_tokens // block_size)]
                chain.append(TraceRequest(seconds, turn.input_tokens, max(1, turn.out), ids, block_size, scope, number))
        return seconds

    lengths = [follow(file.requests, 0.0, scope, file.block_size) for scope, file in enumerate(files)]
    apart = statistics.median(lengths) / len(files) if files else 0.0
    return [
        replace(turn, arrival_seconds=turn.arrival_seconds + apart * turn.scope) for chain in chains for turn in chain
    ]


def shrunk_blocks(request: TraceRequest, shrink: int) -> tuple[int, int]:
    """The tokens of one id and of the whole prompt, once lengths are divided by `shrink`."""
    id_tokens = max(1, request.block_tokens // shrink)
    whole, tail = divmod(request.input_tokens, request.block_tokens)
    return id_tokens, whole * id_tokens + (max(1, tail // shrink) if tail else 0)
