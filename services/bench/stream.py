"""Reads one streamed completion and notes when each token came."""

from itertools import pairwise
from typing import Any

import msgspec

from baton.bench.outcome import Outcome
from baton.bench.workloads import Request


class BrokenStreamError(Exception):
    """The reply is not the whole completion that was asked for."""


class _Delta(msgspec.Struct):
    role: str | None = None
    content: str | None = None


class _Choice(msgspec.Struct):
    index: int = 0
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


_DECODER = msgspec.json.Decoder(_Chunk)


class TokenStream:
    def __init__(self, request: Request, reply: list[str]) -> None:
        self._request = request
        self._reply = reply
        self._times: list[list[float]] = [[] for _ in range(request.choices)]
        self._finished: set[int] = set()
        self._usage: _Usage | None = None

    def feed(self, line: bytes, seconds: float) -> None:
        if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
            return
        try:
            chunk = _DECODER.decode(data)
        except ValueError as error:
            raise BrokenStreamError(f"malformed event: {error}") from error
        if chunk.error is not None:
            raise BrokenStreamError(f"error event: {chunk.error}")
        self._usage = chunk.usage or self._usage
        for choice in chunk.choices:
            self._note(choice, seconds)

    def _note(self, choice: _Choice, seconds: float) -> None:
        if not 0 <= choice.index < len(self._times):
            raise BrokenStreamError(f"choice {choice.index} was not asked for")
        if choice.finish_reason is not None:
            self._finished.add(choice.index)
        text = choice.delta.content if choice.delta else choice.text
        # A chat opens with its role, which is no token. Any other empty text is one that prints as nothing.
        if choice.delta and choice.delta.role and not text:
            return
        self._times[choice.index].append(seconds)
        self._reply.append(text or "")

    @property
    def output_tokens(self) -> int:
        return self._usage.completion_tokens if self._usage else sum(map(len, self._times))

    def check_complete(self) -> None:
        if len(self._finished) < self._request.choices or not all(self._times):
            raise BrokenStreamError("the stream ended before every choice had finished")
        expected = self._request.output_tokens * self._request.choices
        if self.output_tokens < expected:
            raise BrokenStreamError(f"{self.output_tokens} of {expected} tokens; the server must honour ignore_eos")

    def outcome(self, total_seconds: float, error: str | None) -> Outcome:
        details = self._usage.prompt_tokens_details if self._usage else None
        return Outcome(
            prompt_tokens=self._request.prompt_tokens,
            first_token_seconds=round(max(times[0] for times in self._times), 5) if all(self._times) else None,
            total_seconds=round(total_seconds, 5),
            gaps_seconds=[[round(after - before, 5) for before, after in pairwise(times)] for times in self._times],
            output_tokens=self.output_tokens,
            server_prompt_tokens=self._usage.prompt_tokens if self._usage else None,
            cached_tokens=details.cached_tokens if details else None,
            error=error,
        )
