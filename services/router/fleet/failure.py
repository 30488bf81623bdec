"""A failed attempt, and how many of them one request may have."""

from baton.common.errors import RequestError
from baton.v1 import types_pb2 as pb

# A request that has got this far since its last failure was not the cause of it.
_PROGRESS_TOKENS = 16
_HANDOFF_CODES = (pb.FAILURE_CODE_BAD_HANDLE, pb.FAILURE_CODE_TRANSFER_FAILED, pb.FAILURE_CODE_BAD_REPLY)
_CRASH_CODES = (pb.FAILURE_CODE_ENGINE_CRASHED, pb.FAILURE_CODE_WORKER_LOST)
MOVES = {pb.FAILURE_CODE_DRAINED: "it is draining", pb.FAILURE_CODE_CROWDED: "its cache is nearly full"}
_HANDOFF_ATTEMPTS = 2
_CAUSES = {code: name.removeprefix("FAILURE_CODE_").lower() for name, code in pb.FailureCode.items()}
CAUSES = tuple(cause for cause in _CAUSES.values() if cause not in ("unspecified", "invalid"))


class WorkerFailure(Exception):
    def __init__(self, worker: str, code: pb.FailureCode.ValueType, message: str, *, had_job: bool = True) -> None:
        super().__init__(f"worker {worker}: {message}")
        self.is_crash = had_job and code in _CRASH_CODES
        self.worker = worker
        self.code = code

    @property
    def cause(self) -> str:
        return _CAUSES.get(self.code, "unspecified")

    @property
    def is_handoff_fault(self) -> bool:
        return self.code in _HANDOFF_CODES


class Retries:
    """Bounds the attempts of a request that gets nowhere."""

    def __init__(self, max_retries: int) -> None:
        self.avoided: set[str] = set()
        self._max_retries = max_retries
        self._failures = self._bad_handoffs = self._tokens_at_failure = 0

    @property
    def may_transfer(self) -> bool:
        return self._bad_handoffs < _HANDOFF_ATTEMPTS

    @property
    def may_fetch(self) -> bool:
        return not self._bad_handoffs

    def has_progressed(self, output_tokens: int, choices: int) -> bool:
        return output_tokens - self._tokens_at_failure >= _PROGRESS_TOKENS * choices

    def count(self, failure: WorkerFailure, output_tokens: int, *, had_progressed: bool) -> None:
        """Raises RequestError when the request may not try again."""
        if failure.code == pb.FAILURE_CODE_INVALID:
            raise RequestError(400, str(failure))
        if failure.code in (pb.FAILURE_CODE_STALLED, pb.FAILURE_CODE_REFUSED):
            self.avoided.add(failure.worker)
        self._tokens_at_failure = output_tokens
        self._failures = 1 if had_progressed else self._failures + 1
        self._bad_handoffs += failure.is_handoff_fault
        if self._failures > self._max_retries:
            status = 502 if failure.code == pb.FAILURE_CODE_BAD_REPLY else 503
            raise RequestError(status, f"gave up after {self._failures} attempts; {failure}")
