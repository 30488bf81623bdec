"""How the operator's commands reach a router."""

import argparse
import contextlib
import json
import os
import ssl
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterable, Iterator
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any

from baton.cli.control import own_admin_key, split_url
from baton.common.errors import StartError

KEY_HELP = "the admin key (default: BATON_ADMIN_KEY, that of your own `baton up` at this URL, or BATON_API_KEY)"


class Refused(StartError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"the router answered {status}: {message}")
        self.status = status


class _Connection(HTTPConnection):
    """A router refuses an upload before it has read the body. The write then fails, but the reply says why."""

    def request(self, *arguments: Any, **options: Any) -> None:
        self.connect()
        with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
            super().request(*arguments, **options)


class _TlsConnection(_Connection, HTTPSConnection):
    pass


class _Handler(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    def http_open(self, req: urllib.request.Request) -> HTTPResponse:
        return self.do_open(_Connection, req)

    def https_open(self, req: urllib.request.Request) -> HTTPResponse:
        return self.do_open(_TlsConnection, req)


def add_url_argument(parser: argparse.ArgumentParser) -> None:
    url = os.environ.get("BATON_URL", "http://127.0.0.1:8000")
    parser.add_argument("--url", default=url, help="a router's URL (default: BATON_URL, else http://127.0.0.1:8000)")


def add_router_arguments(parser: argparse.ArgumentParser) -> None:
    add_url_argument(parser)
    parser.add_argument("--api-key", help=KEY_HELP)


def with_key(url: str, given: str | None) -> tuple[str, str, bool]:
    """The URL to call, the key to send there, and whether that key came from this user's own `baton up`."""
    parts, key = split_url(url), given or os.environ.get("BATON_ADMIN_KEY", "")
    if not key.strip() and (own := own_admin_key(parts)):
        return own[0].geturl(), own[1], True
    return parts.geturl(), key.strip() or os.environ.get("BATON_API_KEY", "").partition(",")[0].strip(), False


def quoted(segment: str) -> str:
    return urllib.parse.quote(segment.strip(), safe="")


def call_router(args: argparse.Namespace, path: str, method: str = "GET", seconds: float = 10) -> Any:
    with open_router(args, path, method, seconds) as response:
        return json.load(response)


@contextlib.contextmanager
def open_router(
    args: argparse.Namespace,
    path: str,
    method: str = "GET",
    seconds: float = 10,
    body: bytes | Iterable[bytes] | None = None,
    headers: dict[str, str] | None = None,
) -> Iterator[HTTPResponse]:
    try:
        url, key, is_own = with_key(args.url, args.api_key)
        request = urllib.request.Request(url.rstrip("/").removesuffix("/v1") + path, body, headers or {}, method=method)
        if key:
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_own else None), _Handler)
        with opener.open(request, timeout=seconds) as response:
            yield response
    except urllib.error.HTTPError as error:
        raise Refused(error.code, _message(error)) from None
    except (OSError, ValueError, HTTPException) as error:
        cause = getattr(error, "reason", error)
        raise StartError(f"no Baton router answers at {args.url} ({cause}). Start one, or give --url") from None


def _message(error: urllib.error.HTTPError) -> str:
    try:
        return str(json.load(error)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return str(error.reason)
