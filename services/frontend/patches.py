"""Every change that the router makes to vLLM's API layer, each with its reason. `patch` checks them at the start."""

import asyncio
import copy
import functools
import inspect
import uuid
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from types import SimpleNamespace
from typing import Any

import msgspec
import vllm.utils
from starlette.responses import JSONResponse
from transformers.utils import chat_template_utils
from vllm.entrypoints.openai.parser import harmony_utils
from vllm.entrypoints.pooling.embed.serving import ServingEmbedding
from vllm.entrypoints.pooling.pooling.serving import ServingPooling
from vllm.tokenizers import hf, registry

from baton.frontend.direct import ENDPOINTS
from baton.frontend.interface import current_request
from baton.frontend.tokenizing import Tokenizing
from baton.vllm_forms.patching import patch


@functools.cache
def patch_modules() -> None:
    _repeat_ids()
    _repeat_the_time()
    _encode_json_quickly(ENDPOINTS.values())
    _copy_tokenizers_quickly()


def _repeat_ids() -> None:
    """A resumable request must get the same ids on any router, and `random_uuid` makes every id in vLLM's replies."""

    def uuid4() -> uuid.UUID:
        request = current_request.get(None)
        bits = request.random_bits() if request else None
        return uuid.uuid4() if bits is None else uuid.UUID(int=bits)

    patch(vllm.utils, "uuid", SimpleNamespace(uuid4=uuid4), used_by=vllm.utils.random_uuid)


def _repeat_the_time() -> None:
    """Chat templates and Harmony print the date, and a resumed request must have the prompt of its first call."""

    def now() -> datetime:
        request = current_request.get(None)
        return request.first_called.replace(tzinfo=None) if request and request.first_called else datetime.now()

    clock = SimpleNamespace(now=now)
    patch(chat_template_utils, "datetime", clock, used_by=chat_template_utils._cached_compile_jinja_template)
    patch(harmony_utils, "datetime", SimpleNamespace(datetime=clock), used_by=harmony_utils.get_system_message)


def _encode_json_quickly(endpoints: Iterable[Callable[..., Any]]) -> None:
    """`json` takes ten times as long as msgspec for a large reply, and no other thread runs meanwhile."""

    class QuickJSONResponse(JSONResponse):
        def render(self, content: Any) -> bytes:
            return msgspec.json.encode(content)

    for endpoint in endpoints:
        patch(inspect.getmodule(endpoint), "JSONResponse", QuickJSONResponse, used_by=endpoint)
    for handler in (ServingEmbedding, ServingPooling):
        patch(inspect.getmodule(handler), "get_json_response_cls", lambda: QuickJSONResponse, used_by=handler.__init__)


def _copy_tokenizers_quickly() -> None:
    """vLLM gives each thread a deep copy of the tokenizer. Most of that time and memory goes to Python's own copies of
    the vocabulary and the merges, which nothing changes. Only the Rust tokenizer cannot be shared.
    """

    def deepcopy(tokenizer: Any) -> Any:
        twin = object.__new__(type(tokenizer))
        vars(twin).update(vars(tokenizer), _tokenizer=copy.deepcopy(tokenizer._tokenizer))
        return twin

    patch(hf, "copy", SimpleNamespace(copy=copy.copy, deepcopy=deepcopy), used_by=hf.maybe_make_thread_pool)


def forget_tokenizers() -> None:
    """vLLM remembers a tokenizer and its template by their path, at which a new version may have other files."""
    registry.cached_get_tokenizer.cache_clear()


def patch_renderer(renderer: Any, tokenizing: Tokenizing) -> None:
    """vLLM tokenizes a text of any length, and does so on one pool of threads, where short texts wait for long ones."""
    patch(renderer._executor, "submit", tokenizing.submit, used_by=asyncio.BaseEventLoop.run_in_executor)
    patch(renderer, "_tokenize_prompt_async", tokenizing.tokenize, used_by=renderer._tokenize_singleton_prompt_async)


def with_own_response_store(handler: Any, lock: AbstractAsyncContextManager[Any]) -> Any:
    """Returns a copy of the Responses API's handler, with an empty store and this lock around each use of it.

    vLLM keeps all callers' responses in one dict, and has no hook for another store.
    """
    handler = copy.copy(handler)
    for name, value in (("enable_store", True), ("response_store", {}), ("msg_store", {})):
        patch(handler, name, value, used_by=handler._create_responses)
    patch(handler, "response_store_lock", lock, used_by=handler.responses_full_generator)
    return handler
