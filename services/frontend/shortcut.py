"""Writes the plain deltas of a stream as `prefix + json(text) + suffix`, without waking vLLM's handler."""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextvars import ContextVar
from typing import Any

import msgspec

# An event in the middle of a stream, in which nothing but the text can change: no number follows it.
_PLAIN_EVENT = re.compile(
    r'(data: .*"index":0,(?:"text"|"delta":\{"content"):)"(?:[^"\\]|\\.)*"'
    r'(\D*"finish_reason":null\D*"token_ids":null\D*)'
)
_encode = msgspec.json.Encoder().encode


class Shortcut:
    """The handler writes the first and the last events, and any that the client is not ready for.

    The form of an event is learnt from the handler's own.
    """

    def __init__(self, write_now: Callable[[bytes], bool]) -> None:
        self._write_now = write_now
        self._event = b""  # with %b for the text
        self._prompts = 0
        self._unsent_tokens = 0  # still in the handler; no later token may be written before them
        self._bypassed: list[int] = []

    def write(self, text: str, token_ids: list[int]) -> bool:
        if self._event and not self._unsent_tokens and self._write_now(self._event % _encode(text)):
            self._bypassed += token_ids
            return True
        return False

    def leave_to_handler(self, delta: Any) -> None:
        """The handler counts tokens for `usage`, so the delta also gets those that it has not seen."""
        (choice,) = delta.outputs
        choice.token_ids, self._bypassed = [*self._bypassed, *choice.token_ids], []
        self._unsent_tokens += len(choice.token_ids)

    def follow_deltas(self, deltas: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
        """The handler asks for a delta only once it has sent the one before."""

        async def follow() -> AsyncGenerator[Any, None]:
            async for delta in deltas:
                yield delta
                self._unsent_tokens -= len(delta.outputs[0].token_ids)

        self._prompts += 1
        return follow()

    async def follow_events(self, events: AsyncIterator[Any]) -> AsyncGenerator[Any, None]:
        async for event in events:
            if self._prompts == 1 and not self._event and (parts := _PLAIN_EVENT.fullmatch(event)):
                self._event = "%b".join(part.replace("%", "%%") for part in parts.groups()).encode()
            yield event


current_shortcut: ContextVar[Shortcut | None] = ContextVar("current_shortcut", default=None)
