"""Errors, in the shape of the API that was called."""

import math
from http import HTTPStatus
from typing import Any

import msgspec
from starlette.responses import Response

from baton.common.errors import RequestError

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def _body(error: RequestError, path: str) -> dict[str, Any]:
    status, message = error.status, str(error)
    if path.startswith("/v1/messages"):
        kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": message}}
    kind = "Cancelled" if status == 499 else HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error")
    return {"error": {"message": message, "type": f"{kind}Error", "param": error.param, "code": status}}


def error_response(error: RequestError, path: str) -> Response:
    headers = {}
    if error.retry_after == math.inf:
        headers["x-should-retry"] = "false"  # OpenAI's and Anthropic's SDKs obey it
    elif error.status in (429, 503):
        headers["retry-after"] = str(math.ceil(error.retry_after or 5))
    if error.status == 401:
        headers["www-authenticate"] = "Bearer"
    return Response(msgspec.json.encode(_body(error, path)), error.status, headers, "application/json")


def error_event(error: RequestError, path: str) -> bytes:
    """Ends a stream that has begun. It has no id, so resuming starts from the last real event."""
    body = _body(error, path)
    if path == "/v1/responses":
        body |= {"type": "error", "code": str(error.status), "message": str(error), "param": error.param}
    data = b"data: " + msgspec.json.encode(body) + b"\n\n"
    return data + b"data: [DONE]\n\n" if path.endswith("/completions") else b"event: error\n" + data
