"""Builds vLLM's HTTP handlers with no engine behind them."""

import asyncio
import types
import uuid
from collections.abc import Mapping
from typing import Any

import vllm.utils
from fastapi import FastAPI
from vllm import SamplingParams
from vllm.config import DeviceConfig, LoRAConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.anthropic import api_router as messages
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.openai.chat_completion import api_router as chat
from vllm.entrypoints.openai.completion import api_router as completions
from vllm.entrypoints.openai.models import api_router as models
from vllm.entrypoints.openai.responses import api_router as responses
from vllm.entrypoints.serve.exception_handling.register import init_exception_handler
from vllm.entrypoints.serve.tokenize import api_router as tokenize
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from baton.common.settings import RouterSettings
from baton.frontend.client import RouterEngineClient
from baton.frontend.direct import DirectEndpoints
from baton.frontend.interface import current_request
from baton.frontend.media import close_media_access
from baton.frontend.responses import SharedResponses
from baton.frontend.tokenizing import guard_tokenizing
from baton.v1.types_pb2 import Adapter, TokenLog
from baton.vllm_forms.arguments import model_fingerprint, parse_vllm_arguments


class VllmApiLayer:
    """Blocks while it loads the tokenizer, so build it in a thread. Nothing but its adapters changes afterwards."""

    def __init__(self, settings: RouterSettings) -> None:
        arguments = parse_vllm_arguments(settings)
        close_media_access(arguments)
        arguments.renderer_num_workers = max(arguments.renderer_num_workers, 4)  # each has a copy of the tokenizer
        arguments.enable_prompt_tokens_details |= "--no-enable-prompt-tokens-details" not in settings.vllm_args
        if arguments.tool_parser_plugin:
            ToolParserManager.import_tool_parser(arguments.tool_parser_plugin)
        if arguments.reasoning_parser_plugin:
            ReasoningParserManager.import_reasoning_parser(arguments.reasoning_parser_plugin)
        config = config_without_engine(arguments)
        self.fingerprint = model_fingerprint(config.model_config)
        self.model_names = tuple(arguments.served_model_name or [arguments.model])
        static = {module.name: module.path for module in arguments.lora_modules or ()}
        self.static_adapters = static if arguments.enable_lora else None
        self.cors = {
            "allow_origins": arguments.allowed_origins,
            "allow_credentials": arguments.allow_credentials,
            "allow_methods": arguments.allowed_methods,
            "allow_headers": arguments.allowed_headers,
        }
        arguments.lora_modules = None  # the router keeps the fleet's list

        self._client = RouterEngineClient(
            config,
            arguments.prefix_caching_hash_algo,
            arguments.stream_interval,
            timed=arguments.enable_per_request_metrics,
        )
        guard_tokenizing(self._client.renderer, max(settings.max_text_tokens, config.model_config.max_model_len))
        app = FastAPI(openapi_url=None)
        for module in (chat, completions, responses, messages, models, tokenize):
            app.include_router(module.router)
        init_exception_handler(app)
        asyncio.run(init_app_state(self._client, app.state, arguments, ("generate",)))
        app.state.openai_serving_responses = SharedResponses(app.state.openai_serving_responses)
        self.app, self._state = DirectEndpoints(app), app.state
        vllm.utils.uuid = types.SimpleNamespace(uuid4=_uuid4)

    def probe_log(self, prompt_tokens: int) -> TokenLog:
        prompt = tokens_input([0] * prompt_tokens, cache_salt=uuid.uuid4().hex)
        return self._client.prepare(prompt, SamplingParams(max_tokens=2, ignore_eos=True), "probe", {}).log

    def set_adapters(self, adapters: Mapping[str, Adapter]) -> None:
        self._client.adapters = adapters
        self._state.openai_serving_models.lora_requests = {
            name: LoRARequest(name, adapter.engine_id, adapter.path) for name, adapter in adapters.items()
        }


def config_without_engine(arguments: Any) -> VllmConfig:
    engine = AsyncEngineArgs.from_cli_args(arguments)
    engine._set_default_reasoning_config_args()
    model = engine.create_model_config()
    model.quantization = None  # its check wants the device, which a router lacks
    model.enforce_eager = True
    config = VllmConfig(
        model_config=model,
        device_config=DeviceConfig("cpu"),
        structured_outputs_config=engine.create_structured_outputs_config(),
        reasoning_config=engine.reasoning_config,
    )
    config.lora_config = LoRAConfig() if arguments.enable_lora else None
    return config


def _uuid4() -> uuid.UUID:
    """The source of every id in vLLM's replies. A resumable request must get the same ones on any router."""
    request = current_request.get(None)
    bits = request.random_bits() if request else None
    return uuid.uuid4() if bits is None else uuid.UUID(int=bits)
