"""Log lines, as text or JSON. They never hold a key, nor a prompt unless the operator asks."""

import contextlib
import json
import logging
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import UTC, datetime

_held: ContextVar[deque[logging.LogRecord] | None] = ContextVar("held", default=None)
# Where one process runs several workers, each one's task names itself here.
service_name: ContextVar[str | None] = ContextVar("service_name", default=None)


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        # One line for one event, whatever text the message quotes.
        record.message = record.message.replace("\n", "\\n").replace("\r", "\\r").replace("\x1b", "\\x1b")
        if name := service_name.get():
            record.service = name
        request_id = getattr(record, "request_id", None)
        return super().formatMessage(record) + (f" [request {request_id}]" if request_id else "")


class _JsonFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": service_name.get() or self._service,
            "message": record.getMessage(),
            "request_id": getattr(record, "request_id", None),
            **getattr(record, "fields", {}),
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps({name: value for name, value in line.items() if value is not None})


def _redact_vllm(record: logging.LogRecord) -> bool:
    """vLLM's handlers and parsers quote requests and replies in their errors."""
    if record.name.startswith("vllm"):
        kind = record.exc_info[0].__name__ if record.exc_info and record.exc_info[0] else "an error"
        record.msg, record.args = (
            "vLLM reports %s at %s:%d; --log-level debug shows it",
            (kind, record.name, record.lineno),
        )
        record.exc_info = record.exc_text = None
    return True


def _hold_vllm(record: logging.LogRecord) -> bool:
    held = _held.get() if record.name.startswith("vllm") else None
    if held is not None:
        held.append(record)
    return held is None


@contextlib.contextmanager
def holding_vllms_lines() -> Iterator[deque[logging.LogRecord]]:
    """vLLM logs a client's mistake as its own error. What is still in the queue at the end is logged then."""
    held: deque[logging.LogRecord] = deque(maxlen=8)
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)
        for record in held:
            logging.getLogger().handle(record)


def show_requests(logger_name: str) -> None:
    """Lets a logger's lines through unredacted, when the operator has asked for prompts or replies in the log."""
    handler = logging.StreamHandler()
    handler.setFormatter(next((each.formatter for each in logging.getLogger().handlers), None))
    logger = logging.getLogger(logger_name)
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(min(logging.INFO, logging.getLogger("baton").getEffectiveLevel()))


def configure_logging(service: str, log_format: str, level: str, *, sees_text: bool = False) -> None:
    handler = logging.StreamHandler()
    if sees_text and level != "debug":
        handler.addFilter(_hold_vllm)
        handler.addFilter(_redact_vllm)
    text = _TextFormatter("{asctime} {levelname} {service}: {message}", "%H:%M:%S", "{", defaults={"service": service})
    handler.setFormatter(_JsonFormatter(service) if log_format == "json" else text)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    if log_format == "json":
        from huggingface_hub.utils.tqdm import disable_progress_bars

        disable_progress_bars()
    logging.getLogger("baton").setLevel(level.upper())
    for name in ("vllm", "torch.utils.cpp_extension"):
        logging.getLogger(name).setLevel(logging.INFO if level == "debug" else logging.ERROR)
