"""Bounds the tokenizer's work for a heavy call, and keeps it off the threads that ordinary calls need."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from vllm.exceptions import VLLMValidationError

from baton.common.errors import RequestError
from baton.frontend.interface import current_request
from baton.frontend.lanes import HeavyCall

_THREADS = 2
_MEDIA_FIELDS = ("url", "images")
_PIECE_CHARACTERS = 1 << 16
# The tokenizer's memory goes by bytes too, and prose has about 4 of them in a token.
_MOST_BYTES_PER_TOKEN = 8


def guard_tokenizing(renderer: Any, most_tokens: int) -> Callable[[Any], Awaitable[None]]:
    """vLLM tokenizes a text whole, even to truncate or to count it. `most_tokens` is for one text.

    Returns a check of every text in a body, for the pooling handlers, which call the tokenizer themselves.
    """
    submit, tokenize = renderer._executor.submit, renderer._tokenize_prompt_async
    heavy_threads = ThreadPoolExecutor(_THREADS, "tokenizer")

    def submit_by_weight(work: Callable[..., Any], /, *arguments: Any) -> Future[Any]:
        is_heavy = isinstance(current_request.get(None), HeavyCall)
        return (heavy_threads.submit if is_heavy else submit)(work, *arguments)

    async def require_few_tokens(text: str) -> None:
        size, tokens = len(text.encode()), 0
        if size <= most_tokens:
            return
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            tokens += len(await asyncio.wrap_future(heavy_threads.submit(renderer.tokenizer.encode, piece)))
            if max(tokens, size // _MOST_BYTES_PER_TOKEN) > most_tokens:
                message = f"the length of one text is past the limit: --max-text-tokens is {most_tokens}"
                raise VLLMValidationError(message, parameter="input_text")

    async def tokenize_within_limits(prompt: Any, params: Any) -> Any:
        call = current_request.get(None)
        if not isinstance(call, HeavyCall):
            return await tokenize(prompt, params)
        async with call.tokenizing:  # one text at a time, so that calls take turns and a refused one stops
            try:
                call.budget.spend_on_tokenizing(0)
                await require_few_tokens(prompt["prompt"])
                tokenized = await tokenize(prompt, params)
                call.budget.spend_on_tokenizing(len(tokenized["prompt_token_ids"]))
            except RequestError as error:
                raise VLLMValidationError(str(error), parameter="prompt") from None
            return tokenized

    async def check_texts(value: Any) -> None:
        if isinstance(value, str):
            await require_few_tokens(value)
        elif isinstance(value, dict):
            await check_texts([part for name, part in value.items() if name not in _MEDIA_FIELDS])
        elif isinstance(value, list):
            for item in value:
                if not isinstance(item, int):
                    await check_texts(item)

    renderer._executor.submit, renderer._tokenize_prompt_async = submit_by_weight, tokenize_within_limits
    return check_texts
