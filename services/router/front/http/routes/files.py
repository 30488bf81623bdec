"""OpenAI's Files API, for the inputs and results of batches."""

from typing import Annotated, Any, Literal

import msgspec
from starlette.datastructures import UploadFile
from starlette.responses import Response, StreamingResponse

from baton.common.errors import RequestError
from baton.router.batches.input_file import MAX_FILE_BYTES
from baton.router.batches.records import FILE_PREFIX, File
from baton.router.front.http.routes.call import RouteCall, checked, json_response
from baton.router.front.http.routes.paging import ids_after, page_of
from baton.router.front.http.routes.uploads import form_of, too_large

_MAX_NAME_LENGTH = 512


class ExpiresAfter(msgspec.Struct):
    anchor: Literal["created_at"]
    seconds: Annotated[int, msgspec.Meta(ge=3600, le=30 * 86400)]


class _Page(msgspec.Struct):
    after: str | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 10_000
    order: Literal["asc", "desc"] = "desc"
    purpose: str | None = None


async def upload(call: RouteCall) -> Response:
    async with form_of(call) as form:
        if not isinstance(given := form.get("file"), UploadFile):
            raise RequestError(400, "the form needs a file in its field `file`", param="file")
        if form.get("purpose") != "batch":
            raise RequestError(400, 'purpose must be "batch": Baton keeps files only for batches', param="purpose")
        if (given.size or 0) > MAX_FILE_BYTES:
            raise too_large()
        expiry = {name: form[key] for name in ("anchor", "seconds") if (key := f"expires_after[{name}]") in form}
        seconds = checked(expiry, ExpiresAfter, strict=False).seconds if expiry else None
        name = (given.filename or "")[:_MAX_NAME_LENGTH]
        return json_response(_shown(await call.batches.files.upload(call.caller.name, name, given.file, seconds)))


async def list_all(call: RouteCall) -> Response:
    page = checked(call.query, _Page, strict=False)
    ids = await ids_after(call, FILE_PREFIX, page.after, newest_first=page.order == "desc")
    records = call.batches.files.catalog.load_each(call.caller.name, ids)
    files = (_shown(each) async for each in records if isinstance(each, File) and page.purpose in (None, each.purpose))
    return await page_of(files, page.limit)


async def show(call: RouteCall) -> Response:
    return json_response(_shown(await _find(call)))


async def content(call: RouteCall) -> Response:
    return await download(call, (await _find(call)).id)


async def delete(call: RouteCall) -> Response:
    await call.batches.files.catalog.delete(call.caller.name, (await _find(call)).id)
    return json_response({"id": call.id, "object": "file", "deleted": True})


async def download(call: RouteCall, id: str) -> Response:
    size, chunks = await call.batches.files.content(call.caller.name, id)
    return StreamingResponse(chunks, headers={"content-length": str(size)}, media_type="application/octet-stream")


async def _find(call: RouteCall) -> File:
    return await call.batches.files.find(call.caller.name, call.id)


def _shown(file: File) -> dict[str, Any]:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size,
        "created_at": int(file.created_at),
        "expires_at": int(file.kept_until),
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
        "status_details": None,
    }
