"""A pooling model's one output, in the form that vLLM's handlers take."""

import math

from vllm.outputs import PoolingOutput, PoolingRequestOutput
from vllm.v1.engine import EngineCoreRequest

from baton.common.budget import Budget
from baton.frontend.interface import Decoded
from baton.v1.types_pb2 import Output
from baton.vllm_forms.arrays import tensor_of


class PooledDecoder:
    def __init__(self, request: EngineCoreRequest, budget: Budget) -> None:
        self._request = request
        self._budget = budget

    def decode(self, output: Output, token_ids: list[int]) -> tuple[Decoded | None, bool]:
        self._budget.spend_on_pooled(math.prod(output.pooled.shape))
        request, pooled = self._request, PoolingOutput(tensor_of(output.pooled))
        cached = output.usage.cached_tokens
        return PoolingRequestOutput(request.external_req_id, pooled, request.prompt_token_ids, cached, True), False

    def merge(self, earlier: Decoded, later: Decoded) -> None:
        raise AssertionError("a pooling job has one output")
