"""Errors, in the shape of the API that was called."""

import math
from http import HTTPStatus
from typing import Any

import msgspec
from starlette.responses import Response

from baton.common.errors import RequestError

PASSING_STATUSES = (408, 429, 500, 502, 503, 504)  # the same call may succeed later
_USUAL_RETRY_SECONDS = 5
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
    is_passing = error.status in PASSING_STATUSES
    # OpenAI's and Anthropic's SDKs obey both. Without the first they go by the status alone.
    headers = {"x-should-retry": "true" if is_passing and error.should_retry else "false"}
    if error.retry_after is None and error.should_retry and error.status in (429, 503):
        headers["retry-after"] = str(_USUAL_RETRY_SECONDS)
    elif error.retry_after is not None and error.retry_after < math.inf:
        headers["retry-after"] = str(max(1, math.ceil(error.retry_after)))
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
