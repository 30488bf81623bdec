"""`python -m benchmarks.scripted.noop_api PORT`: vLLM's own API server, over an engine that does nothing."""

import asyncio
import gc
import sys

import uvicorn
import uvloop
from vllm import CompletionOutput, RequestOutput
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.sampling_params import RequestOutputKind

from baton.common.settings import RouterSettings
from baton.frontend.client import RouterEngineClient
from baton.frontend.layer import config_without_engine
from baton.vllm_forms.arguments import parse_vllm_arguments


class NoOpEngine(RouterEngineClient):
    """Checks no request and detokenizes nothing, both of which Baton's router does."""

    async def check_health(self) -> None:
        pass

    async def generate(self, prompt, sampling_params, request_id, **options):
        assert sampling_params.output_kind == RequestOutputKind.DELTA
        for left in reversed(range(sampling_params.max_tokens)):
            output = CompletionOutput(0, " word", [1000], None, None, finish_reason=None if left else "length")
            yield RequestOutput(request_id, "", prompt["prompt_token_ids"], None, [output], finished=not left)
            await asyncio.sleep(0)


async def serve(port: int) -> None:
    arguments = parse_vllm_arguments(RouterSettings())
    config = config_without_engine(arguments)
    app = build_app(arguments, ("generate",), config.model_config)
    await init_app_state(NoOpEngine(config, arguments), app.state, arguments, ("generate",))
    gc.freeze()  # as vLLM does at start
    await uvicorn.Server(uvicorn.Config(app, port=port, lifespan="off", access_log=False, log_level="error")).serve()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
