"""Holds a request to its key's tokens a minute."""

import asyncio
import math

from baton.common.errors import RequestError
from baton.common.tasks import Tasks
from baton.router.request.caller import Caller
from baton.scheduling.views import RESERVED_OUTPUT_TOKENS
from baton.state.token_buckets import TokenBuckets
from baton.v1.types_pb2 import TokenLog


class Limiter:
    def __init__(self, buckets: TokenBuckets, tasks: Tasks) -> None:
        self._buckets = buckets
        self._tasks = tasks

    def meter(self, caller: Caller) -> "Meter | None":
        limit = caller.tokens_per_minute
        return Meter(self._buckets, self._tasks, caller.label, limit) if limit else None


class Meter:
    """A request draws its prompts and a guess at its output before it is queued. Its end corrects the guess."""

    def __init__(self, buckets: TokenBuckets, tasks: Tasks, name: str, limit: int) -> None:
        self._buckets = buckets
        self._tasks = tasks
        self._name = name
        self._limit = limit
        self._level: float | None = None
        self._prompt_tokens = self._expected = self._drawn = 0
        self._drawing: asyncio.Task[None] | None = None
        self._is_refused = False

    @property
    def headers(self) -> list[tuple[bytes, bytes]]:
        """OpenAI's."""
        values = {"limit": str(self._limit)}
        if self._level is not None:
            values |= {"remaining": str(max(0, int(self._level))), "reset": f"{self._seconds_until(self._limit):.3f}s"}
        return [(f"x-ratelimit-{name}-tokens".encode(), value.encode()) for name, value in values.items()]

    def expect(self, log: TokenLog) -> None:
        prompt = len(log.prompt_token_ids)
        output = 0 if log.params.HasField("pooling") else min(log.max_tokens, RESERVED_OUTPUT_TOKENS) * len(log.choices)
        self._prompt_tokens += prompt
        # No bucket holds more than its limit, so prompts that pass it are refused without drawing anything.
        self._expected = max(self._prompt_tokens, min(self._limit, self._expected + prompt + output))

    async def reserve(self) -> None:
        """Raises RequestError at the limit. Once a request is in, its later prompts may overdraw."""
        while self._drawn < self._expected and not self._is_refused:
            if self._drawing is None or self._drawing.done():
                # A task of its own, as a cancel in the middle would leave unknown what was drawn.
                self._drawing = self._tasks.spawn(self._draw(self._expected - self._drawn))
            await asyncio.shield(self._drawing)
        limit = f"the key {self._name!r} has {self._limit} tokens a minute"
        if self._prompt_tokens > self._limit:
            raise RequestError(429, f"{limit}, and this request's prompts alone have more", retry_after=60)
        if self._is_refused:
            wait = max(1, math.ceil(self._seconds_until(self._expected)))
            raise RequestError(429, f"{limit}, and this request needs {self._expected}", retry_after=wait)

    def settle(self, tokens: int) -> None:
        async def correct() -> None:
            if self._drawing:
                await self._drawing
            if tokens != self._drawn:
                await self._buckets.draw(self._name, self._limit, tokens - self._drawn, may_overdraw=True)

        self._tasks.spawn(correct())

    async def _draw(self, tokens: int) -> None:
        is_granted, self._level = await self._buckets.draw(
            self._name, self._limit, tokens, may_overdraw=self._drawn > 0
        )
        self._is_refused = not is_granted
        self._drawn += tokens * is_granted

    def _seconds_until(self, level: int) -> float:
        return max(0.0, level - (self._level or 0)) * 60 / self._limit
