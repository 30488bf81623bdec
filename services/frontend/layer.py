"""Builds vLLM's HTTP handlers with no engine behind them."""

import asyncio
import dataclasses
import shlex
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI
from vllm import SamplingParams
from vllm.config import DeviceConfig, LoRAConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.pooling.factories import init_pooling_state
from vllm.entrypoints.serve.exception_handling.register import init_exception_handler
from vllm.entrypoints.serve.tokenize import api_router as tokenize
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.v1.metrics.buckets import histogram_buckets

from baton.common.environment import flag_name
from baton.common.errors import StartError
from baton.common.metrics import VLLM_REQUEST_HISTOGRAMS
from baton.common.settings import RouterSettings
from baton.frontend.client import RouterEngineClient
from baton.frontend.direct import GENERATING_MODULES, DirectEndpoints
from baton.frontend.interface import POOLING_PATHS, SCORING_PATHS, WorkerFlags
from baton.frontend.media import close_media_access
from baton.frontend.patches import forget_tokenizers, patch_modules, patch_renderer
from baton.frontend.responses import SharedResponses
from baton.frontend.server_flags import Middleware, apply_log_flags, documentation
from baton.frontend.tokenizing import Tokenizing
from baton.v1.types_pb2 import Adapter, TokenLog
from baton.vllm_forms.arguments import changed, given_flags, model_fingerprint, parse_vllm_arguments
from baton.vllm_forms.flag_support import NEED_TRUST

# The attributes of the app's state that vLLM sets only for the tasks that a model has.
_POOLING_HANDLERS = {
    "/v1/embeddings": "serving_embedding",
    "/v2/embed": "serving_embedding",
    "/pooling": "serving_pooling",
    "/classify": "serving_classification",
    **dict.fromkeys(SCORING_PATHS, "serving_scores"),
}


class VllmApiLayer:
    """Blocks while it loads the tokenizer, so build it in a thread."""

    def __init__(self, settings: RouterSettings, worker_flags: WorkerFlags | None = None) -> None:
        """Without `worker_flags`, the router's own flags describe the model."""
        arguments = _arguments(settings, worker_flags)
        patch_modules()
        forget_tokenizers()
        close_media_access(arguments)
        apply_log_flags(arguments)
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
        self.histogram_buckets = {
            family: histogram_buckets(family, config.model_config.max_model_len, arguments.custom_histogram_buckets)
            for family, _ in (() if arguments.disable_log_stats else VLLM_REQUEST_HISTOGRAMS.values())
        }
        arguments.lora_modules = None  # the router keeps the fleet's list
        arguments.enable_flash_late_interaction = False

        self._arguments, self._client = arguments, RouterEngineClient(config, arguments)
        self._generates = bool(self._client.tasks)
        tokenizing = Tokenizing(self._client.renderer, max(settings.max_text_tokens, config.model_config.max_model_len))
        patch_renderer(self._client.renderer, tokenizing)
        app = self._handlers()
        self.app, self._state = DirectEndpoints(app, tokenizing.check_texts), app.state
        names = ("openai_serving_chat", "openai_serving_completion") * (arguments.fingerprint_mode in ("full", "hash"))
        handlers = filter(None, (getattr(app.state, name, None) for name in names))
        self._fingerprints = [(handler, handler.system_fingerprint) for handler in handlers]
        self.with_middleware = Middleware(arguments.middleware if worker_flags is None else [], app).around
        self.docs = documentation(arguments) if worker_flags is None else None

    def name_version(self, version: str) -> None:
        for handler, text in self._fingerprints:
            handler.system_fingerprint = f"{text}-{version}" if version else text

    @property
    def needs_tasks(self) -> bool:
        return not self._client.tasks

    def take_tasks(self, tasks: Sequence[str]) -> None:
        logger = self._state.serving_tokenization.request_logger
        init_pooling_state(self._client, self._state, self._arguments, logger, tuple(tasks))
        self._client.tasks = tuple(tasks)

    def serves(self, path: str) -> bool:
        if path in POOLING_PATHS:
            return self.needs_tasks or bool(getattr(self._state, _POOLING_HANDLERS[path], None))
        if path == "/tokenizer_info":
            return bool(self._arguments.enable_tokenizer_info_endpoint)
        return self._generates or not path.startswith("/v1/")

    async def model_cards(self) -> list[dict[str, Any]]:
        return [card.model_dump() for card in (await self._state.openai_serving_models.show_available_models()).data]

    def probe_log(self, prompt_tokens: int) -> TokenLog:
        prompt = tokens_input([0] * prompt_tokens, cache_salt=uuid.uuid4().hex)
        return self._client.prepare(prompt, SamplingParams(max_tokens=2, ignore_eos=True), "probe", {}).log

    def set_adapters(self, adapters: Mapping[str, Adapter]) -> None:
        self._client.adapters = adapters
        self._state.openai_serving_models.lora_requests = {
            name: LoRARequest(name, adapter.engine_id, adapter.path) for name, adapter in adapters.items()
        }

    def _handlers(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        for module in GENERATING_MODULES if self._generates else ():
            app.include_router(module.router)
        init_exception_handler(app)
        asyncio.run(init_app_state(self._client, app.state, self._arguments, self._client.tasks))
        tokenize.attach_router(app)
        if self._generates:
            app.state.openai_serving_responses = SharedResponses(app.state.openai_serving_responses)
        return app


def _arguments(settings: RouterSettings, of_workers: WorkerFlags | None) -> Any:
    """The router's flags, such as a tool parser, apply to every version of its model. Those in --model-args do not."""
    is_own = of_workers is None or of_workers.is_routers_model
    if of_workers is None:
        flags = (*shlex.split(settings.model_args or ""), *settings.vllm_args)
        arguments = parse_vllm_arguments(dataclasses.replace(settings, vllm_args=flags))
    else:
        arguments = parse_vllm_arguments(settings, [*(given_flags(settings) if is_own else ()), *of_workers.flags])
        if settings.worker_flags != "any" and (names := changed(arguments, NEED_TRUST)):
            raise StartError(f"a router takes {flag_name(names[0])} from a worker only with --worker-flags any")
    if is_own:
        arguments.renderer_num_workers = max(arguments.renderer_num_workers, 4)  # each has a copy of the tokenizer
    return arguments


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
