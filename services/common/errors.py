"""Errors that a user is meant to read."""

import math


class StartError(Exception):
    """A service cannot start. The message is one line that names the cause."""


class NoRoom(StartError):
    """The machine has too little memory, or too few free GPUs, for some workers."""


class RequestError(Exception):
    """Ends a request with this HTTP status; the gRPC front maps the status to its own code."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        retry_after: float | None = None,
        should_retry: bool = True,
    ) -> None:
        """`retry_after` is in seconds; infinity means never. Without `should_retry` an SDK does not retry unasked."""
        super().__init__(message)
        self.status = status
        self.param = param
        self.retry_after = retry_after
        self.should_retry = should_retry and retry_after != math.inf


def one_line(error: BaseException) -> str:
    """A library's error without its layout, short enough for a terminal."""
    return " ".join(str(error).split())[:500] or type(error).__name__
