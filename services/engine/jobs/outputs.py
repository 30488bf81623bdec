"""Writes what a step gave one choice as Baton's `Output`."""

import time

from vllm.v1.engine import EngineCoreOutput
from vllm.v1.request import Request

from baton.engine.jobs.choices import EARLIER_TOKENS
from baton.engine.jobs.statuses import ChoiceStatus
from baton.v1.types_pb2 import Output
from baton.vllm_forms.arrays import write_logprobs


def write_output(request: Request, output: EngineCoreOutput, message: Output) -> None:
    state = request.baton
    if output.new_logprobs is not None:
        write_logprobs(output.new_logprobs, message.output_logprobs)
    if output.new_prompt_logprobs_tensors is not None:
        write_logprobs(output.new_prompt_logprobs_tensors, message.input_logprobs)
    if state.first_output_at is None:
        state.first_output_at = time.monotonic()
        if state.first_choice is None:
            _write_usage(request, output, message)
    if request.num_preemptions > state.reported_preemptions and not state.lost_tokens:
        message.preemptions = request.num_preemptions - state.reported_preemptions
        message.recomputed_tokens = state.recomputed_tokens
        state.reported_preemptions, state.recomputed_tokens = request.num_preemptions, 0
    if state.status is not ChoiceStatus.DECODING:
        message.timings.CopyFrom(state.timings(time.monotonic()))
    if state.status is ChoiceStatus.FINISHED:
        message.finish_reason = str(request.get_finished_reason())
        if isinstance(request.stop_reason, int):
            message.stop_token_id = request.stop_reason
        elif request.stop_reason:
            message.stop_text = request.stop_reason


def _write_usage(request: Request, output: EngineCoreOutput, message: Output) -> None:
    state = request.baton
    earlier = len(request.sampling_params.extra_args[EARLIER_TOKENS])  # the last of them never had KV
    message.usage.CopyFrom(state.usage(request.num_prompt_tokens + max(0, earlier - 1)))
    message.usage.first_token_seconds = state.first_output_at - state.started_at
    if output.prefill_stats:
        message.usage.cache_written_tokens = output.prefill_stats.num_cache_creation_tokens
