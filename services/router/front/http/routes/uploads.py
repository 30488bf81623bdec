"""Reads the two kinds of body that may be too large for memory, into temporary files."""

import asyncio
import codecs
import contextlib
import re
import tempfile
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import IO, Annotated

import msgspec
from starlette.datastructures import FormData, Headers
from starlette.formparsers import MultiPartException, MultiPartParser

from baton.common.errors import RequestError
from baton.common.sizes import format_size
from baton.router.batches.input_file import MAX_CUSTOM_ID_LENGTH, MAX_FILE_BYTES, MAX_LINES, digest
from baton.router.batches.storage import StorageFailed, in_turn, write_all
from baton.router.front.http.routes.call import RouteCall

_FORM_BYTES = 16 << 10  # for the fields and headers around a file
_SILENT_SECONDS, _WHOLE_SECONDS = 60, 3600
_MOST_AT_ONCE = 16  # for each caller
_READ_BYTES = 1 << 20
_NEXT_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+")*+([\[\]{}])')

_uploading = Counter[str]()


class _Item(msgspec.Struct):
    custom_id: Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_CUSTOM_ID_LENGTH)]
    params: msgspec.Raw


class _Emptied(msgspec.Struct, forbid_unknown_fields=True):
    """A message batch, with `{}` in the place of each request."""

    requests: Annotated[list[dict[str, int]], msgspec.Meta(min_length=1)]


@contextlib.asynccontextmanager
async def form_of(call: RouteCall) -> AsyncIterator[FormData]:
    if not call.headers.get(b"content-type", b"").lower().startswith(b"multipart/form-data"):
        raise RequestError(400, "the body must be multipart/form-data, with the fields `file` and `purpose`")
    async with _body(call, MAX_FILE_BYTES + _FORM_BYTES) as chunks:
        parser = MultiPartParser(Headers(scope=call.scope), chunks, max_files=1, max_fields=8, max_part_size=1024)
        try:
            form = await parser.parse()
        except MultiPartException as error:
            raise RequestError(400, error.message) from None
        try:
            yield form
        finally:
            await form.close()


@contextlib.asynccontextmanager
async def message_requests_of(call: RouteCall) -> AsyncIterator[tuple[IO[bytes], int, int]]:
    """Yields the requests of a message batch as the lines of an input file, with their number and the file's size."""
    async with _body(call, MAX_FILE_BYTES) as chunks:
        with tempfile.TemporaryFile() as body, tempfile.TemporaryFile() as lines:
            await write_all(chunks, body)
            total, size = await in_turn(lambda: _write_lines(body, lines, call.router.settings.max_body_size))
            yield lines, total, size


def too_large() -> RequestError:
    return RequestError(413, f"a batch's input has at most {format_size(MAX_FILE_BYTES)}")


@contextlib.asynccontextmanager
async def _body(call: RouteCall, most_bytes: int) -> AsyncIterator[AsyncGenerator[bytes, None]]:
    async def chunks() -> AsyncGenerator[bytes, None]:
        size, has_more = 0, True
        while has_more:
            async with asyncio.timeout(_SILENT_SECONDS):
                message = await call.receive()
            if message["type"] == "http.disconnect":
                raise RequestError(499, "the client went away")
            size, has_more = size + len(message["body"]), message.get("more_body", False)
            if size > most_bytes:
                raise too_large()
            yield message["body"]

    declared, name = call.headers.get(b"content-length", b""), call.caller.name
    if (size := int(declared) if declared.isdigit() else 0) > most_bytes:
        raise too_large()
    if _uploading[name] >= _MOST_AT_ONCE:
        raise RequestError(429, f"a key may have {_MOST_AT_ONCE} uploads at once", retry_after=1)
    _uploading[name] += 1
    try:
        await call.batches.files.require_room(name, size - _FORM_BYTES)
        async with asyncio.timeout(_WHOLE_SECONDS):
            yield chunks()
    except TimeoutError:
        raise RequestError(408, "the body did not arrive in time") from None
    except OSError as error:
        raise StorageFailed(error) from None
    finally:
        _uploading[name] -= 1


def _write_lines(body: IO[bytes], lines: IO[bytes], most_item_bytes: int) -> tuple[int, int]:
    ids: set[bytes] = set()
    for index, text in enumerate(_items(body, most_item_bytes)):
        if index == MAX_LINES:
            raise RequestError(400, f"a batch has at most {MAX_LINES:,} requests")
        try:
            item = msgspec.json.decode(text, type=_Item)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise RequestError(400, f"requests.{index}: {error}") from None
        if (id := digest(item.custom_id)) in ids:
            raise RequestError(400, f"requests.{index}: an earlier request has the custom_id {item.custom_id!r}")
        ids.add(id)
        line = msgspec.json.encode({"custom_id": item.custom_id, "body": item.params})
        lines.write(line.replace(b"\n", b" ") + b"\n")
    size = lines.tell()
    lines.seek(0)
    return len(ids), size


def _items(body: IO[bytes], most_item_bytes: int) -> Iterator[bytes]:
    """Yields the text of each object in `{"requests": [...]}`, and then checks the text around them.

    It only counts brackets. A JSON library would hold the whole body, or build values that take many times their size.
    """
    around, text = bytearray(), body.read(_READ_BYTES).removeprefix(codecs.BOM_UTF8)
    depth = start = end = 0  # `text` is passed on up to `start`, and its brackets are counted up to `end`
    while end - start <= most_item_bytes and len(around) <= 64 * MAX_LINES:
        if found := _NEXT_BRACKET.match(text, end):
            opens, end = found[1] in b"[{", found.end()
            depth += 1 if opens else -1
            if depth == 3 and opens:
                around += text[start : end - 1] + b"{}"
                start = end - 1
            elif depth == 2 and not opens:
                yield text[start:end]
                start = end
        elif len(text) - start > most_item_bytes:
            break
        elif more := body.read(max(_READ_BYTES, len(text) - end)):
            text, start, end = text[start:] + more, 0, end - start
        else:
            try:
                msgspec.json.decode(around + text[start:] if depth < 3 else around, type=_Emptied)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                raise RequestError(400, f'the body must be JSON of the form {{"requests": [...]}}: {error}') from None
            return
    raise RequestError(413, f"a request in the batch is over --max-body-size, {format_size(most_item_bytes)}")
