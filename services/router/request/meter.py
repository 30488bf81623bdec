"""Holds a request to its team's tokens a minute."""

import asyncio
import math
import time

from baton.common.errors import RequestError
from baton.common.tasks import Tasks, wait_at_most
from baton.router.request.allowance import Allowance
from baton.state.token_buckets import Bucket
from baton.v1.types_pb2 import TokenLog

_REFUND_CHECK_SECONDS = 1.0


class Meter:
    """A request draws tokens before it spends them, never more than the limit in all, and returns the rest at its end.

    Its first draw is refused if the bucket is short. Later ones put the bucket in debt and wait until that is repaid,
    so a request that has begun goes before those that have not.
    """

    def __init__(self, bucket: Bucket, tasks: Tasks) -> None:
        self.bucket = bucket
        self.has_max_tokens = True  # if the client gave none, the limit is its max_tokens
        self._tasks = tasks
        self._prompt_tokens = self._most = 0  # `_most` is the most that the request can spend
        self._wanted = self._drawn = self._usable = 0
        self._drawing: asyncio.Task[None] | None = None
        self._refusal: RequestError | None = None
        self._is_settled = asyncio.Event()

    def expect(self, log: TokenLog) -> Allowance:
        """Adds a prompt. It may lower max_tokens to fit the limit, which unlike the level is the same at a resume."""
        prompt, limit = len(log.prompt_token_ids), self.bucket.limit
        choices = 0 if log.params.HasField("pooling") else len(log.choices)
        if choices and not self.has_max_tokens:
            share = (limit - self._most - prompt) // choices
            log.max_tokens = min(log.max_tokens, max(share, log.params.sampling.min_tokens, 1))
        self._prompt_tokens += prompt
        self._most += prompt + choices * log.max_tokens
        return Allowance(log, self._draw)

    def settle(self, tokens: int) -> None:
        async def correct() -> None:
            if self._drawing:
                await self._drawing
            if tokens != self._drawn:
                await self.bucket.draw(tokens - self._drawn, may_overdraw=True)

        self._is_settled.set()
        self._tasks.spawn(correct())

    @property
    def _can_fit(self) -> bool:
        return max(self._most, self._wanted) <= self.bucket.limit

    async def _draw(self, tokens: int) -> None:
        """Returns once the tokens may be spent. The draws of a batch's prompts go to Redis together."""
        wanted = self._wanted = self._wanted + tokens
        while self._usable < wanted and not self._refusal:
            if self._drawing is None or self._drawing.done():
                # A task of its own, as a cancel in the middle would leave unknown what was drawn.
                self._drawing = self._tasks.spawn(self._draw_wanted())
            await asyncio.shield(self._drawing)
        if self._refusal:
            raise self._refusal

    async def _draw_wanted(self) -> None:
        bucket = self.bucket
        tokens = self._wanted - self._drawn if self._can_fit else 0  # 0 gets the level, for the headers
        is_granted = await bucket.draw(tokens, may_overdraw=self._drawn > 0)
        self._drawn += tokens * is_granted
        if self._prompt_tokens > bucket.limit:
            self._refuse("this request's prompts alone have more", math.inf)
        elif not self._can_fit:
            self._refuse("this request's prompts and n times max_tokens come to more", math.inf)
        elif not is_granted:
            self._refuse(f"this request needs {self._wanted}", bucket.seconds_until(self._wanted))
        else:
            await self._wait_out_debt()
            self._usable = self._drawn

    async def _wait_out_debt(self) -> None:
        """Waits until the debt is repaid. Later draws do not lengthen the wait, and refunds may shorten it."""
        bucket = self.bucket
        repaid = time.monotonic() + bucket.seconds_until(0)
        while (wait := min(repaid - time.monotonic(), bucket.seconds_until(0))) > 0:
            if await wait_at_most(self._is_settled, min(wait, _REFUND_CHECK_SECONDS)):
                return
            await bucket.draw(0, may_overdraw=True)

    def _refuse(self, why: str, retry_after: float) -> None:
        message = f"the key {self.bucket.name!r} has {self.bucket.limit} tokens a minute, and {why}"
        self._refusal = RequestError(429, message, retry_after=retry_after)
