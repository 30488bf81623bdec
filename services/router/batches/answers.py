"""A line's answer in the form of OpenAI's or Anthropic's results, and the answers that are not stored yet."""

import contextlib
from collections import Counter
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from baton.router.batches.log import Answers
from baton.router.batches.records import Batch, Outcome
from baton.state.usage import Entry, merge

_FULL_BYTES = 4 << 20


class Reply(NamedTuple):
    """What the request of one line has got."""

    status: int
    body: bytes
    request_id: str
    retry_after: float | None  # None unless the same request may succeed later
    usage: Entry | None


class Unsent(NamedTuple):
    """Why a line has no reply."""

    outcome: Outcome
    code: str
    message: str


CANCELLED = Unsent(Outcome.CANCELLED, "batch_cancelled", "The batch was cancelled before this request ended.")
EXPIRED = Unsent(Outcome.EXPIRED, "batch_expired", "The completion window expired before this request ended.")
NO_ROOM = Unsent(Outcome.ERRORED, "storage_full", "This key's files and results have reached --max-files-size.")


class _Details(msgspec.Struct):
    reasoning_tokens: int | None = None


class _Usage(msgspec.Struct):
    completion_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Body(msgspec.Struct):
    usage: _Usage


class Unstored:
    """Collects answers for the next entry of a batch's log."""

    def __init__(self, batch: Batch) -> None:
        self.counts = Counter[Outcome]()
        self._batch = batch
        self._numbers: list[int] = []
        self._usage: dict[tuple[str, ...], Entry] = {}
        self._tokens = Counter[str]()
        self._outputs, self._errors = bytearray(), bytearray()

    @property
    def is_full(self) -> bool:
        return self._size >= _FULL_BYTES

    @property
    def answers(self) -> Answers:
        usage = list(self._usage.values())
        return Answers(self._numbers, usage, bytes(self._outputs), bytes(self._errors), dict(self.counts))

    def add(self, number: int, custom_id: str | None, result: Reply | Unsent) -> None:
        if isinstance(result, Unsent):
            outcome = result.outcome
        else:
            outcome = Outcome.SUCCEEDED if result.status < 400 else Outcome.ERRORED
            self._count_tokens(result)
        if self._batch.is_of_messages:
            line, file = {"custom_id": custom_id, "result": _anthropic_result(outcome, result)}, self._outputs
        else:
            line = {"id": f"batch_req_{self._batch.id[-16:]}{number:08x}", "custom_id": custom_id} | _openai(result)
            file = self._outputs if outcome is Outcome.SUCCEEDED else self._errors
        file += msgspec.json.encode(line) + b"\n"
        self._numbers.append(number)
        self.counts[outcome] += 1

    def added_to(self, batch: Batch) -> Batch:
        counts, tokens = Counter(batch.counts) + self.counts, Counter(batch.tokens) + self._tokens
        return replace(batch, counts=dict(counts), tokens=dict(tokens), answer_bytes=batch.answer_bytes + self._size)

    @property
    def _size(self) -> int:
        return len(self._outputs) + len(self._errors)

    def _count_tokens(self, reply: Reply) -> None:
        if not (used := reply.usage):
            return
        merge(self._usage, used)
        self._tokens.update(input=used.input_tokens, cached=used.cached_tokens, output=used.output_tokens)
        if used.output_tokens:
            with contextlib.suppress(msgspec.DecodeError):
                reported = msgspec.json.decode(reply.body, type=_Body).usage
                details = reported.completion_tokens_details or reported.output_tokens_details or _Details()
                self._tokens.update(reasoning=details.reasoning_tokens or 0)


def _openai(result: Reply | Unsent) -> dict[str, Any]:
    if isinstance(result, Unsent):
        return {"response": None, "error": {"code": result.code, "message": result.message}}
    response = {"status_code": result.status, "request_id": result.request_id, "body": msgspec.Raw(result.body)}
    return {"response": response, "error": None}


def _anthropic_result(outcome: Outcome, result: Reply | Unsent) -> Any:
    if isinstance(result, Reply):
        return {"type": outcome, "message" if outcome is Outcome.SUCCEEDED else "error": msgspec.Raw(result.body)}
    if outcome is Outcome.ERRORED:
        error = {"type": "invalid_request_error", "message": result.message}
        return {"type": outcome, "error": {"type": "error", "error": error}}
    return {"type": "canceled" if outcome is Outcome.CANCELLED else outcome}
