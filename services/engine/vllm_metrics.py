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
            self._logger.record(step.scheduler_stats, iteration)
        except Exception:
            logger.exception("vLLM's metrics failed; the step's requests go on")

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
