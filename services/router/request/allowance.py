"""Pauses a sequence when it has used up the tokens that it took from its team's rate limit."""

import asyncio
from collections.abc import Awaitable, Callable

from baton.frontend.interface import Decoded
from baton.router.request.sequence import Sequence
from baton.scheduling.views import RESERVED_OUTPUT_TOKENS
from baton.v1.types_pb2 import Output, TokenLog

Deliver = Callable[[Output, Decoded | None], None]


class Allowance:
    """Takes tokens in parts, before they are needed. A sequence that runs out leaves its worker until it has more."""

    def __init__(self, log: TokenLog, draw: Callable[[int], Awaitable[None]]) -> None:
        self._log = log
        self._draw = draw
        self._sequence: Sequence | None = None  # while there is more to draw for it
        self._paid = self._most = self._instalment = 0  # in output tokens
        self._paying: asyncio.Task[None] | None = None
        self._interruption: asyncio.Timeout | None = None

    def watching(self, deliver: Deliver) -> Deliver:
        def deliver_and_count(output: Output, decoded: Decoded | None) -> None:
            deliver(output, decoded)
            if self._sequence:
                self._keep_ahead(self._sequence)

        return deliver_and_count

    async def spend(self, sequence: Sequence, dispatch: Callable[[], Awaitable[None]]) -> None:
        """Runs `dispatch` until the sequence ends. Raises RequestError at the limit."""
        self._most = self._tokens_to_come(sequence)
        self._instalment = RESERVED_OUTPUT_TOKENS * len(sequence.open_choices)
        self._paid = min(self._most, self._instalment)
        await self._draw(sequence.prompt_tokens + self._paid)
        self._sequence = sequence if self._paid < self._most else None
        try:
            while not sequence.is_finished:
                await self._run_while_paid(dispatch)
                if self._paying and not sequence.is_finished:
                    sequence.recorder.note_pause()
                    await self._paying
        finally:
            self._sequence = None
            if self._paying:
                self._paying.cancel()

    def _tokens_to_come(self, sequence: Sequence) -> int:
        log, choices = self._log, sequence.open_choices
        if log.params.HasField("pooling"):
            return 0
        if not sequence.output_tokens:
            return log.max_tokens * len(choices)
        lengths = [len(choice.output_token_ids) for choice in sequence.job(choices).log.choices]
        log.max_tokens = max(log.max_tokens, max(lengths) + 1)  # the limit may have been lowered since it was stored
        return log.max_tokens * len(choices) - sum(lengths)

    async def _run_while_paid(self, dispatch: Callable[[], Awaitable[None]]) -> None:
        interruption = asyncio.timeout(None)
        try:
            async with interruption as self._interruption:
                await dispatch()
        except TimeoutError:
            if not interruption.expired():
                raise
        finally:
            self._interruption = None

    def _keep_ahead(self, sequence: Sequence) -> None:
        left = self._paid - sequence.new_tokens
        if left > self._instalment // 2 or sequence.is_finished:
            return
        if self._paying is None or self._paying.done():
            self._paying = asyncio.create_task(self._pay())
        if left <= 0 and self._interruption:
            self._interruption.reschedule(0)
            self._interruption = None

    async def _pay(self) -> None:
        tokens = min(self._instalment, self._most - self._paid)
        await self._draw(tokens)
        self._paid += tokens
        if self._paid == self._most:
            self._sequence = None
