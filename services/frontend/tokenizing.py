"""Chooses the thread on which a call's template and tokenizer run, and bounds the tokenizer's work for a heavy call."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vllm.exceptions import VLLMValidationError

from baton.common.errors import RequestError
from baton.frontend.heavy_calls import HeavyCall
from baton.frontend.interface import Weight, current_request, current_weight

_HEAVY_THREADS = 2
_MEDIA_FIELDS = ("url", "images")
_PIECE_CHARACTERS = 1 << 16
# The tokenizer's memory goes by bytes too, and prose has about 4 of them in a token.
_MOST_BYTES_PER_TOKEN = 8


class Tokenizing:
    """`submit` and `tokenize` take the place of the renderer's own. `most_tokens` is the limit for one text."""

    def __init__(self, renderer: Any, most_tokens: int) -> None:
        self._tokenizer = renderer.tokenizer
        self._submit = renderer._executor.submit
        self._tokenize = renderer._tokenize_prompt_async
        self._most_tokens = most_tokens
        self._heavy_threads = ThreadPoolExecutor(_HEAVY_THREADS, "tokenizer")

    def submit(self, fn: Callable[..., Any], /, *args: Any) -> Any:
        weight = current_weight.get()
        if weight is Weight.TINY:
            return _run_at_once(fn, *args)
        submit = self._heavy_threads.submit if weight is Weight.HEAVY else self._submit
        return submit(contextvars.copy_context().run, fn, *args)  # a template asks the current request for the time

    async def tokenize(self, *args: Any) -> Any:
        call = current_request.get(None)
        if not isinstance(call, HeavyCall):
            return await self._tokenize(*args)
        async with call.tokenizing:  # one text at a time, so that calls take turns and a refused one stops
            try:
                call.budget.spend_on_tokenizing(0)
                await self._check_text(args[0]["prompt"])
                tokenized = await self._tokenize(*args)
                call.budget.spend_on_tokenizing(len(tokenized["prompt_token_ids"]))
            except RequestError as error:
                raise VLLMValidationError(str(error), parameter="prompt") from None
            return tokenized

    async def check_texts(self, value: Any) -> None:
        """Checks every text in a body. The pooling handlers need this, as they call the tokenizer themselves."""
        if isinstance(value, str):
            await self._check_text(value)
        elif isinstance(value, dict):
            await self.check_texts([part for name, part in value.items() if name not in _MEDIA_FIELDS])
        elif isinstance(value, list):
            for item in value:
                if not isinstance(item, int):
                    await self.check_texts(item)

    async def _check_text(self, text: str) -> None:
        """Counts its tokens in pieces. vLLM tokenizes a text whole, even to truncate it."""
        size, tokens = len(text.encode()), 0
        if size <= self._most_tokens:
            return
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            tokens += len(await asyncio.wrap_future(self._heavy_threads.submit(self._tokenizer.encode, piece)))
            if max(tokens, size // _MOST_BYTES_PER_TOKEN) > self._most_tokens:
                message = f"the length of one text is past the limit: --max-text-tokens is {self._most_tokens}"
                raise VLLMValidationError(message, parameter="input_text")


def _run_at_once(work: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
    future = asyncio.get_running_loop().create_future()
    try:
        future.set_result(work(*args))
    except Exception as error:
        future.set_exception(error)
    return future
