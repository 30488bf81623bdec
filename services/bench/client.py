"""Sends requests to an OpenAI-compatible server."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp

from baton.bench.errors import BenchError
from baton.bench.outcome import Outcome
from baton.bench.prompts import Prompts
from baton.bench.stream import BrokenStreamError, TokenStream
from baton.bench.workloads import Request

# Below the 5 s after which uvicorn closes an idle connection, so that no request is lost to that race.
KEEPALIVE_SECONDS = 2
ERROR_BODY_BYTES = 300


@dataclass(frozen=True)
class Client:
    session: aiohttp.ClientSession
    api_url: str
    model: str
    timeout_seconds: float

    async def send(self, request: Request, prompts: Prompts, due: float | None = None) -> Outcome:
        """Times run from `due`, on the monotonic clock. A failure is an outcome, never an exception."""
        start = time.monotonic() if due is None else due
        path = "completions" if request.conversation is None else "chat/completions"
        body = prompts.body(request) | {
            "model": self.model,
            "max_tokens": request.output_tokens,
            "n": request.choices,
            "temperature": 0.0 if request.choices == 1 else 1.0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        stream = TokenStream(request, prompts.reply_to(request))
        failure = None
        try:
            async with (
                asyncio.timeout(self.timeout_seconds),
                self.session.post(f"{self.api_url}/{path}", json=body) as reply,
            ):
                await _check_status(reply)
                async for line in reply.content:
                    stream.feed(line, time.monotonic() - start)
            stream.check_complete()
        except TimeoutError:
            failure = f"not finished after {self.timeout_seconds:g} s"
        except (BrokenStreamError, aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            failure = str(error) or type(error).__name__
        return stream.outcome(time.monotonic() - start, failure)


@asynccontextmanager
async def connect(
    url: str, model: str | None = None, api_key: str | None = None, timeout_seconds: float = 120
) -> AsyncIterator[Client]:
    """Without a model, takes the first that the server lists."""
    if not url.startswith(("http://", "https://")):
        raise BenchError(f"the URL must start with http:// or https://, but is {url!r}")
    api_url = url.rstrip("/").removesuffix("/v1") + "/v1"
    async with aiohttp.ClientSession(
        # A limit on connections would queue requests here, and so close the loop.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_SECONDS),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        timeout=aiohttp.ClientTimeout(total=None),
    ) as session:
        yield Client(session, api_url, model or await _first_model(session, api_url, timeout_seconds), timeout_seconds)


async def _first_model(session: aiohttp.ClientSession, api_url: str, timeout_seconds: float) -> str:
    try:
        async with asyncio.timeout(timeout_seconds), session.get(f"{api_url}/models") as reply:
            await _check_status(reply)
            return str((await reply.json())["data"][0]["id"])
    except (BrokenStreamError, aiohttp.ClientError, TimeoutError) as error:
        raise BenchError(f"cannot list the models at {api_url}: {str(error) or 'timed out'}") from error
    except (LookupError, TypeError, ValueError) as error:
        raise BenchError(f"{api_url}/models lists no model; name one with --model") from error


async def _check_status(reply: aiohttp.ClientResponse) -> None:
    if reply.status != 200:
        body = await reply.content.read(ERROR_BODY_BYTES)
        raise BrokenStreamError(f"HTTP {reply.status}: {body.decode(errors='replace')}")
