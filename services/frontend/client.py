"""The engine client that vLLM's handlers call. It checks a request as vLLM does, and gives it to the router."""

import copy
import functools
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, cast

from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.exceptions import VLLMValidationError
from vllm.renderers import renderer_from_config
from vllm.renderers.inputs.preprocess import extract_prompt_components
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash, maybe_convert_block_hash
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.request import Request

from baton.common.budget import Budget
from baton.common.errors import RequestError
from baton.common.settings import Limits
from baton.frontend.decoder import VllmDecoder
from baton.frontend.interface import Decoded, Prompt, current_request
from baton.frontend.shortcut import current_shortcut
from baton.v1.types_pb2 import Adapter, Choice, TokenLog
from baton.vllm_forms.params import lora_request, params_message

# Each of these in `vllm_xargs` would steer the engine's handling of KV.
_RESERVED_EXTRA_ARGS = ("kv_", "ec_", "baton_")
_FLOAT32_RANGE = (1e-30, 1e30)


class RouterEngineClient:
    """The part of vLLM's `EngineClient` that the allowed routes use."""

    errored = False

    def __init__(self, config: VllmConfig, hash_algorithm: str, stream_interval: int, *, timed: bool = False) -> None:
        """`timed` gives each output the timestamps behind a reply's `metrics`."""
        self._timed = timed
        self.vllm_config = config
        self.model_config = config.model_config
        self.renderer = renderer_from_config(config)
        self.input_processor = InputProcessor(config, self.renderer)
        self.adapters: Mapping[str, Adapter] = {}
        self._stream_interval = stream_interval
        self._hash = get_hash_fn_by_name(hash_algorithm)
        init_none_hash(self._hash)

    def check_admission(self, n: int = 1) -> None:
        """The router admits a request once it knows its size."""

    def generate(
        self, prompt: Any, sampling_params: SamplingParams, request_id: str, **options: Any
    ) -> AsyncGenerator[Decoded, None]:
        """Not a generator itself, so a bad request fails before any stream starts."""
        request = current_request.get()
        try:
            prepared = self.prepare(prompt, sampling_params, request_id, options, request.budget)
            decoder, shortcut = cast(VllmDecoder, prepared.decoder), current_shortcut.get()
            if shortcut and decoder.take_shortcut(shortcut):
                return shortcut.follow_deltas(request.start(prepared))
            outputs = request.start(prepared)
            return decoder.with_prompt_logprobs(outputs) if prepared.has_heavy_outputs else outputs
        except RequestError as error:
            request.end(error)
            raise
        except Exception as error:
            # Some handlers call this from inside their stream, where an exception would come too late.
            reply = create_error_response(error).error
            request.end(RequestError(reply.code, reply.message, param=reply.param))
            raise

    def prepare(
        self,
        prompt: Any,
        params: SamplingParams,
        request_id: str,
        options: Mapping[str, Any],
        budget: Budget | None = None,
    ) -> Prompt:
        budget = budget or Budget(Limits())
        self._check(params, options.get("priority", 0))
        request = self.input_processor.process_inputs(
            request_id, prompt, params, ("generate",), lora_request=options.get("lora_request")
        )
        if request.prompt_embeds is not None:
            raise VLLMValidationError("prompt_embeds is not supported", parameter="prompt_embeds")
        request.external_req_id = request_id
        request.reasoning_ended = options.get("reasoning_ended")
        request.reasoning_parser_kwargs = options.get("reasoning_parser_kwargs")
        params, tokens = request.sampling_params, len(request.prompt_token_ids)
        budget.spend_on_prompt(tokens, params.n)
        if has_prompt_logprobs := params.prompt_logprobs is not None:
            others = params.prompt_logprobs if params.prompt_logprobs >= 0 else self.model_config.get_vocab_size()
            budget.spend_on_logprobs(tokens * params.n * (1 + others))

        adapter = self.adapters[request.lora_request.lora_name] if request.lora_request else None
        for_engine = copy.copy(request)
        for_engine.lora_request = adapter and lora_request(adapter)
        log = TokenLog(
            prompt_token_ids=request.prompt_token_ids,
            choices=[Choice(index=index) for index in range(params.n)],
            max_tokens=min(params.max_tokens, self.model_config.max_model_len - tokens),
            priority=options.get("priority", 0),
            params=params_message(request),
            adapter=adapter,
            slow_start=bool(request.mm_features or request.lora_request or params.structured_outputs),
        )
        text = extract_prompt_components(self.model_config, prompt).text
        decoder = VllmDecoder(request, text, self.renderer.tokenizer, self._stream_interval, budget, timed=self._timed)
        block_hashes = functools.lru_cache(1)(functools.partial(self._block_hashes, for_engine))
        return Prompt(log, block_hashes, decoder, has_prompt_logprobs)

    def _check(self, params: SamplingParams, priority: int) -> None:
        """Refuses what vLLM's own checks let through to an engine that would die of it."""
        for name in params.extra_args or ():
            if name.startswith(_RESERVED_EXTRA_ARGS):
                raise VLLMValidationError(f"a client cannot set {name}", parameter=name)
        vocabulary = self.model_config.get_vocab_size()
        if not all(0 <= token < vocabulary for token in params.stop_token_ids):
            raise VLLMValidationError(f"stop_token_ids must be in 0..{vocabulary - 1}", parameter="stop_token_ids")
        for name, value in (("seed", params.seed), ("priority", priority), ("top_k", params.top_k)):
            if value is not None and not -(2**63) <= value < 2**63:
                raise VLLMValidationError(f"{name} must fit in 64 bits", parameter=name)
        if not _FLOAT32_RANGE[0] < params.repetition_penalty < _FLOAT32_RANGE[1]:
            raise VLLMValidationError("repetition_penalty is out of range", parameter="repetition_penalty")

    def _block_hashes(self, request: EngineCoreRequest, block_size: int) -> Sequence[int]:
        if len(request.prompt_token_ids) < block_size or request.sampling_params.skip_reading_prefix_cache:
            return ()
        hashed = Request.from_engine_core_request(request, get_request_block_hasher(block_size, self._hash))
        return [maybe_convert_block_hash(block) for block in hashed.block_hashes]
