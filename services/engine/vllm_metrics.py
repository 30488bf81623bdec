"""vLLM's own Prometheus series, fed as its API server would feed them."""

import copy
import logging
from typing import Any

from prometheus_client import REGISTRY, generate_latest
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequest
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.stats import IterationStats

from baton.common.metrics import VLLM_REQUEST_SERIES

logger = logging.getLogger(__name__)


class VllmMetrics:
    def __init__(self, core: Any) -> None:
        self._is_on = core.log_stats
        self._scheduler = core.scheduler
        self._logger = PrometheusStatLogger(core.vllm_config, [0])
        self._logger.log_engine_initialized()
        self._requests = OutputProcessor(None, log_stats=True)

    def add(self, request: EngineCoreRequest) -> None:
        if not self._is_on:
            return
        counted = copy.copy(request)
        if params := request.sampling_params:
            counted.sampling_params = SamplingParams(
                max_tokens=params.max_tokens, output_kind=RequestOutputKind.FINAL_ONLY
            )
        self._requests.add_request(counted, None)

    def abort(self, request_ids: list[str]) -> None:
        self._requests.abort_requests(request_ids, internal=True)

    def record(self, step: EngineCoreOutputs) -> None:
        """Drops the step's logprobs, so call it last."""
        if not self._is_on:
            return
        try:
            for output in step.outputs:
                output.new_logprobs = output.new_prompt_logprobs_tensors = None
            iteration = IterationStats() if step.outputs else None
            self._requests.process_outputs(step.outputs, step.timestamp, iteration)
            if step.scheduler_stats and self._scheduler.flex.requests:
                self._leave_out_flex(step.scheduler_stats)
            self._logger.record(step.scheduler_stats, iteration)
        except Exception:
            logger.exception("vLLM's metrics failed; the step's requests go on")

    def _leave_out_flex(self, stats: Any) -> None:
        """Autoscalers and load balancers read these gauges."""
        flex, blocks = self._scheduler.flex, self._scheduler.kv_cache_manager.block_pool.num_gpu_blocks - 1
        running, waiting = flex.counts()
        stats.num_running_reqs -= running
        stats.num_waiting_reqs = max(0, stats.num_waiting_reqs - waiting)
        stats.kv_cache_usage = max(0.0, stats.kv_cache_usage - flex.room.held_blocks / max(blocks, 1))

    def render(self) -> bytes:
        return generate_latest(self) if self._is_on else b""

    def collect(self) -> list[Any]:
        """A job is only a part of a request, so the series about requests leave their names to the routers."""
        families = [family for family in REGISTRY.collect() if family.name.startswith("vllm")]
        for family in families:
            if family.name.removeprefix("vllm:") in VLLM_REQUEST_SERIES:
                family.name = family.name.replace("vllm:", "vllm_job:")
                family.samples = [
                    each._replace(name=each.name.replace("vllm:", "vllm_job:")) for each in family.samples
                ]
        return families
