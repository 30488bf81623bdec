"""The engine client that vLLM's handlers call. It checks a request as vLLM does, and gives it to the router."""

import contextlib
import copy
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from typing import Any, cast

from vllm import PoolingParams, SamplingParams
from vllm.config import VllmConfig
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.exceptions import VLLMValidationError
from vllm.renderers import renderer_from_config
from vllm.renderers.inputs.preprocess import extract_prompt_components
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.request import Request

from baton.common.budget import Budget
from baton.common.errors import RequestError
from baton.common.settings import Limits
from baton.frontend.cache_scope import confine_to_cache
from baton.frontend.decoder import VllmDecoder
from baton.frontend.interface import Decoded, Prompt, current_request
from baton.frontend.interface import Request as Call
from baton.frontend.pooled import PooledDecoder
from baton.frontend.shortcut import current_shortcut
from baton.v1.types_pb2 import Adapter, Choice, TokenLog
from baton.vllm_forms.media import name_media
from baton.vllm_forms.params import lora_request, params_message

# Each of these in `vllm_xargs` would steer the engine's handling of KV.
_RESERVED_EXTRA_ARGS = ("kv_", "ec_", "baton_")
_FLOAT32_RANGE = (1e-30, 1e30)


class RouterEngineClient:
    """The part of vLLM's `EngineClient` that the allowed routes use."""

    errored = False

    def __init__(self, config: VllmConfig, arguments: Any) -> None:
        self.vllm_config = config
        self.model_config = config.model_config
        self.renderer = renderer_from_config(config)
        self.input_processor = InputProcessor(config, self.renderer)
        self.adapters: Mapping[str, Adapter] = {}
        self.tasks: tuple[str, ...] = ()
        self._timed = arguments.enable_per_request_metrics
        self._has_priorities = arguments.scheduling_policy == "priority"
        self._stream_interval = arguments.stream_interval
        self._hash = get_hash_fn_by_name(arguments.prefix_caching_hash_algo)
        if self.model_config.runner_type == "generate":
            self.tasks = ("generate",)
            init_none_hash(self._hash)

    def check_admission(self, n: int = 1) -> None:
        """The router admits a request once it knows its size."""

    def generate(
        self, prompt: Any, sampling_params: SamplingParams, request_id: str, **options: Any
    ) -> AsyncGenerator[Decoded, None]:
        """Not a generator itself, so a bad request fails before any stream starts."""
        request = current_request.get()
        with _ending_at_errors(request):
            prepared = self.prepare(prompt, sampling_params, request_id, options, request)
            decoder, shortcut = cast(VllmDecoder, prepared.decoder), current_shortcut.get()
            if shortcut and decoder.take_shortcut(shortcut):
                return shortcut.follow_deltas(request.start(prepared))
            outputs = request.start(prepared)
            return decoder.with_prompt_logprobs(outputs) if prepared.has_heavy_outputs else outputs

    def encode(
        self, prompt: Any, pooling_params: PoolingParams, request_id: str, **options: Any
    ) -> AsyncGenerator[Decoded, None]:
        call = current_request.get()
        with _ending_at_errors(call):
            request = self._process(prompt, pooling_params, request_id, options)
            confine_to_cache(request, call.cache)
            call.budget.spend_on_prompt(len(request.prompt_token_ids), 1)
            log = self._log(request, options, call.mix, choices=1, max_tokens=1)
            log.slow_start = True  # an encoder takes a whole input in one step, however long it is
            return call.start(Prompt(log, lambda block_size: (), PooledDecoder(request, call.budget)))

    def prepare(
        self,
        prompt: Any,
        params: SamplingParams,
        request_id: str,
        options: Mapping[str, Any],
        call: Call | None = None,
    ) -> Prompt:
        """Checks a prompt and builds its token log. `call` is None for a prompt that the router itself has made."""
        budget, mix = (call.budget, call.mix) if call else (Budget(Limits()), None)
        self._check(params)
        request = self._process(prompt, params, request_id, options)
        if call:
            confine_to_cache(request, call.cache)
        request.reasoning_ended = options.get("reasoning_ended")
        request.reasoning_parser_kwargs = options.get("reasoning_parser_kwargs")
        params, tokens = request.sampling_params, len(request.prompt_token_ids)
        budget.spend_on_prompt(tokens, params.n)
        if has_prompt_logprobs := params.prompt_logprobs is not None:
            others = params.prompt_logprobs if params.prompt_logprobs >= 0 else self.model_config.get_vocab_size()
            budget.spend_on_logprobs(tokens * params.n * (1 + others))

        max_tokens = min(params.max_tokens, self.model_config.max_model_len - tokens)
        log = self._log(request, options, mix, choices=params.n, max_tokens=max_tokens)
        log.slow_start = bool(request.mm_features or log.HasField("adapter") or params.structured_outputs)
        text = extract_prompt_components(self.model_config, prompt).text
        decoder = VllmDecoder(request, text, self.renderer.tokenizer, self._stream_interval, budget, timed=self._timed)
        return Prompt(log, _BlockHashes(request, log, self._hash), decoder, has_prompt_logprobs)

    def _process(self, prompt: Any, params: Any, request_id: str, options: Mapping[str, Any]) -> EngineCoreRequest:
        _require_64_bits("priority", options.get("priority"))
        request = self.input_processor.process_inputs(
            request_id, prompt, params, self.tasks, lora_request=options.get("lora_request")
        )
        if request.prompt_embeds is not None:
            raise VLLMValidationError("prompt_embeds is not supported", parameter="prompt_embeds")
        request.external_req_id = request_id
        return request

    def _log(
        self, request: EngineCoreRequest, options: Mapping[str, Any], mix: Adapter | None, choices: int, max_tokens: int
    ) -> TokenLog:
        log = TokenLog(
            prompt_token_ids=request.prompt_token_ids,
            choices=[Choice(index=index) for index in range(choices)],
            max_tokens=max_tokens,
            priority=options.get("priority", 0) if self._has_priorities else 0,
            params=params_message(request),
            adapter=self.adapters[request.lora_request.lora_name] if request.lora_request else mix,
        )
        if request.mm_features:
            name_media(log, request.mm_features)
        return log

    def _check(self, params: SamplingParams) -> None:
        """Refuses what vLLM's own checks let through to an engine that would die of it."""
        for name in params.extra_args or ():
            if name.startswith(_RESERVED_EXTRA_ARGS):
                raise VLLMValidationError(f"a client cannot set {name}", parameter=name)
        vocabulary = self.model_config.get_vocab_size()
        if not all(0 <= token < vocabulary for token in params.stop_token_ids):
            raise VLLMValidationError(f"stop_token_ids must be in 0..{vocabulary - 1}", parameter="stop_token_ids")
        _require_64_bits("seed", params.seed)
        _require_64_bits("top_k", params.top_k)
        if not _FLOAT32_RANGE[0] < params.repetition_penalty < _FLOAT32_RANGE[1]:
            raise VLLMValidationError("repetition_penalty is out of range", parameter="repetition_penalty")


class _BlockHashes:
    """Computes a prompt's block hashes once for each block size, cut to 64 bits as in the workers' cache events."""

    def __init__(self, request: EngineCoreRequest, log: TokenLog, hash_block: Callable[[Any], bytes]) -> None:
        self._request = copy.copy(request)
        self._request.lora_request = lora_request(log.adapter) if log.HasField("adapter") else None
        self._hash = hash_block
        self._known: dict[int, list[int]] = {}

    def __call__(self, block_size: int) -> Sequence[int]:
        request = self._request
        if len(request.prompt_token_ids) < block_size or request.sampling_params.skip_reading_prefix_cache:
            return ()
        if block_size not in self._known:
            hashed = Request.from_engine_core_request(request, get_request_block_hasher(block_size, self._hash))
            self._known[block_size] = [int.from_bytes(block[-8:]) for block in hashed.block_hashes]
        return self._known[block_size]


@contextlib.contextmanager
def _ending_at_errors(call: Call) -> Iterator[None]:
    """Some handlers submit from inside their stream, where an exception comes too late to end the call."""
    try:
        yield
    except RequestError as error:
        call.end(error)
        raise
    except Exception as error:
        reply = create_error_response(error).error
        call.end(RequestError(reply.code, reply.message, param=reply.param))
        raise


def _require_64_bits(name: str, value: int | None) -> None:
    if value is not None and not -(2**63) <= value < 2**63:
        raise VLLMValidationError(f"{name} must fit in 64 bits", parameter=name)
