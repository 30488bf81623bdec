"""Detokenizing, stop strings and logprobs, by vLLM's own output processor."""

import copy
from typing import Any

from vllm import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import FINISH_REASON_STRINGS, EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine.output_processor import OutputProcessor, RequestState
from vllm.v1.engine.parallel_sampling import ParentRequest
from vllm.v1.metrics.stats import PrefillStats
from vllm.v1.outputs import LogprobsLists, LogprobsTensors

from baton.engine.arrays import logprob_columns
from baton.engine.interface import Decoded
from baton.v1.types_pb2 import Output

_FINISH_REASONS = {name: FinishReason(value) for value, name in enumerate(FINISH_REASON_STRINGS)}


class VllmDecoder:
    """Lives as long as the request, so held-back text and split characters survive any change of worker."""

    def __init__(self, request: EngineCoreRequest, prompt_text: str | None, tokenizer: Any, stream_interval: int):
        params = request.sampling_params
        self._is_delta = params.output_kind == RequestOutputKind.DELTA
        self._processor = OutputProcessor(tokenizer, log_stats=False, stream_interval=stream_interval)
        self._unstarted = set(range(params.n))
        self._first: Output | None = None
        self._plain: RequestState | None = None
        if params.n == 1:
            self._ids = [request.request_id]
            self._processor.add_request(request, prompt_text)
            state = self._processor.request_states[request.request_id]
            is_bare = params.num_logprobs is None and params.prompt_logprobs is None and not params.stop
            if is_bare and self._is_delta and state.stream_interval == 1:
                self._plain = state
            return
        self._ids = []
        parent = ParentRequest(request)
        for index in range(params.n):
            child = copy.copy(request)
            child.request_id, child.sampling_params = parent.get_child_info(index)
            self._ids.append(child.request_id)
            self._processor.add_request(child, prompt_text, parent, index)

    def decode(self, output: Output) -> tuple[Decoded | None, bool]:
        if self._plain and not (self._unstarted or output.finish_reason):
            return _plain_delta(self._plain, output.token_ids[:]), False
        step = EngineCoreOutput(self._ids[output.choice], output.token_ids[:])
        if output.HasField("output_logprobs"):
            step.new_logprobs = LogprobsLists(*logprob_columns(output.output_logprobs))
        if output.finish_reason:
            step.finish_reason = _FINISH_REASONS[output.finish_reason]
            if kind := output.WhichOneof("stop_reason"):
                step.stop_reason = getattr(output, kind)
        if self._unstarted and output.choice in self._unstarted:
            self._describe_prompt(step, output)
        result = self._processor.process_outputs([step])
        return result.request_outputs[0] if result.request_outputs else None, bool(result.reqs_to_abort)

    def merge(self, earlier: Any, later: Any) -> None:
        earlier.add(later, aggregate=self._is_delta)

    def _describe_prompt(self, step: EngineCoreOutput, output: Output) -> None:
        """The prompt was computed once, so what the very first output says of it goes for every choice."""
        first = self._first or output
        self._unstarted.remove(output.choice)
        self._first = first if self._unstarted else None
        step.prefill_stats = PrefillStats(num_cached_tokens=first.usage.cached_tokens)
        if first.HasField("input_logprobs"):
            step.new_prompt_logprobs_tensors = LogprobsTensors(*logprob_columns(first.input_logprobs))


def _plain_delta(state: RequestState, token_ids: list[int]) -> RequestOutput:
    """What the output processor gives in the middle of a stream of bare text, by a shorter way."""
    state.detokenizer.update(token_ids, False)
    choice = CompletionOutput(0, state.detokenizer.get_next_output_text(False, True), token_ids, None, None)
    # Given None for the prompt's text, which only a first output needs, a handler would look for it at every token.
    delta = RequestOutput(state.external_req_id, state.prompt or "", state.prompt_token_ids, None, [choice], False)
    delta.lora_request = state.lora_request
    delta.num_cached_tokens = state.num_cached_tokens
    delta.num_cache_creation_tokens = state.num_cache_creation_tokens
    return delta
