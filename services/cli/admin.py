"""How the operator's commands reach a router."""

import argparse
import json
import os
import urllib.error
import urllib.parse
import urllib.request
from typing import Any

from baton.common.errors import StartError


def add_router_arguments(parser: argparse.ArgumentParser) -> None:
    url = os.environ.get("BATON_URL", "http://127.0.0.1:8000")
    key = os.environ.get("BATON_ADMIN_KEY") or os.environ.get("BATON_API_KEY", "").partition(",")[0]
    parser.add_argument("--url", default=url, help="a router (default: BATON_URL, else http://127.0.0.1:8000)")
    parser.add_argument("--api-key", default=key, help="the admin or API key (default: BATON_ADMIN_KEY, BATON_API_KEY)")


def quoted(segment: str) -> str:
    return urllib.parse.quote(segment.strip(), safe="")


def call_router(args: argparse.Namespace, path: str, method: str = "GET", seconds: float = 10) -> Any:
    base = (args.url if "://" in args.url else f"http://{args.url}").rstrip("/").removesuffix("/v1")
    try:
        headers = {"Authorization": f"Bearer {args.api_key.strip()}"} if args.api_key else {}
        request = urllib.request.Request(base + path, headers=headers, method=method)
        with urllib.request.urlopen(request, timeout=seconds) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        raise StartError(f"the router answered {error.code}: {_message(error)}") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "reason", error)
        raise StartError(f"no Baton router answers at {base} ({cause}). Start one, or give --url") from None


def _message(error: urllib.error.HTTPError) -> str:
    try:
        return str(json.load(error)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return str(error.reason)
