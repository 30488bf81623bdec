"""Gives chat templates and Harmony the time of a resumable request's first call, so that its prompt never changes."""

import contextvars
import types
from collections.abc import Callable
from concurrent.futures import Future
from datetime import datetime
from typing import Any

from transformers.utils import chat_template_utils
from vllm.entrypoints.openai.parser import harmony_utils

from baton.frontend.interface import current_request

_on_thread: contextvars.ContextVar[datetime | None] = contextvars.ContextVar("first_called", default=None)


def pin_clock(renderer: Any) -> None:
    submit = renderer._executor.submit

    def submit_with_time(work: Callable[..., Any], /, *arguments: Any) -> Future[Any]:
        """Templates run on threads, which do not see the current request."""
        if first_called := _first_called():
            context = contextvars.Context()
            context.run(_on_thread.set, first_called)
            work, arguments = context.run, (work, *arguments)
        future: Future[Any] = submit(work, *arguments)
        return future

    renderer._executor.submit = submit_with_time
    clock = types.SimpleNamespace(now=lambda: _first_called() or datetime.now())
    vars(chat_template_utils)["datetime"] = clock
    harmony_utils.datetime = types.SimpleNamespace(datetime=clock)


def _first_called() -> datetime | None:
    request = current_request.get(None)
    return request.first_called.replace(tzinfo=None) if request and request.first_called else _on_thread.get()
