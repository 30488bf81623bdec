"""Detokenizing, stop strings and logprobs, by vLLM's own output processor."""

import copy
import itertools
import time
from collections.abc import AsyncGenerator
from typing import Any

from vllm import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import FINISH_REASON_STRINGS, EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine.detokenizer import uses_fast_detokenizer
from vllm.v1.engine.logprobs import LogprobsProcessor
from vllm.v1.engine.output_processor import OutputProcessor, RequestState
from vllm.v1.engine.parallel_sampling import ParentRequest
from vllm.v1.metrics.stats import PrefillStats, RequestStateStats
from vllm.v1.outputs import LogprobsLists, LogprobsTensors

from baton.common.budget import Budget
from baton.frontend.interface import Decoded
from baton.frontend.shortcut import Shortcut
from baton.v1.types_pb2 import Output
from baton.vllm_forms.arrays import logprob_columns

_FINISH_REASONS = {name: FinishReason(value) for value, name in enumerate(FINISH_REASON_STRINGS)}
# A detokenizer needs only the prompt's end. Given all of it, it decodes all of it again at the first token.
_PRIMING_TOKENS = 32
_MOST_TOKENS_IN_CHARACTER = 4


class VllmDecoder:
    """Lives as long as the request, so held-back text and split characters survive any change of worker."""

    def __init__(
        self,
        request: EngineCoreRequest,
        prompt_text: str | None,
        tokenizer: Any,
        stream_interval: int,
        budget: Budget,
        *,
        timed: bool = False,
    ) -> None:
        params = request.sampling_params
        self._request = request
        self._tokenizer = tokenizer
        self._budget = budget
        self._is_delta = params.output_kind == RequestOutputKind.DELTA
        self._processor = OutputProcessor(tokenizer, log_stats=timed, stream_interval=stream_interval)
        self._unstarted = set(range(params.n))
        self._first: Output | None = None
        self._made_at = time.monotonic()
        self._ids: list[str] = []
        parent = ParentRequest(request) if params.n > 1 else None
        prompt_end = _prompt_end(request, tokenizer)
        for index in range(params.n):
            child = copy.copy(request)
            child.prompt_token_ids = prompt_end
            if parent:
                child.request_id, child.sampling_params = parent.get_child_info(index)
            self._ids.append(child.request_id)
            self._processor.add_request(child, prompt_text, parent, index)
            state = self._processor.request_states[child.request_id]
            state.prompt_token_ids, state.prompt_len = request.prompt_token_ids, len(request.prompt_token_ids)
        is_bare = params.num_logprobs is None and params.prompt_logprobs is None and not (timed or parent)
        self._plain = state if is_bare and self._is_delta and state.stream_interval == 1 else None
        self._shortcut: Shortcut | None = None

    def take_shortcut(self, shortcut: Shortcut) -> bool:
        """Returns whether this stream is plain text, and so uses the shortcut. Call it before the first output."""
        self._shortcut = shortcut if self._plain else None
        return bool(self._shortcut)

    def decode(self, output: Output, token_ids: list[int]) -> tuple[Decoded | None, bool]:
        state, shortcut = self._plain, self._shortcut
        if not state or self._unstarted or output.finish_reason:
            delta, stopped = self._process(output, token_ids)
        else:
            # In the middle of a plain text stream, this does the output processor's work at less cost.
            detokenizer = state.detokenizer
            earlier_tokens = len(detokenizer.token_ids)
            if stop := detokenizer.update(token_ids, False):
                del token_ids[len(detokenizer.token_ids) - earlier_tokens :]
                delta, stopped = state.make_request_output(token_ids, None, FinishReason.STOP, stop), True
            else:
                text = detokenizer.get_next_output_text(False, True)
                if shortcut and shortcut.write(text, token_ids):
                    return None, False
                delta, stopped = _plain_delta(state, text, token_ids), False
        if shortcut:
            shortcut.leave_to_handler(delta)
        return delta, stopped

    def _process(self, output: Output, token_ids: list[int]) -> tuple[Decoded | None, bool]:
        step = EngineCoreOutput(self._ids[output.choice], token_ids)
        if not self._is_delta:
            self._budget.spend_on_reply(len(step.new_token_ids))
        if output.HasField("output_logprobs"):
            step.new_logprobs = LogprobsLists(*logprob_columns(output.output_logprobs))
            if not self._is_delta:
                self._budget.spend_on_logprobs(step.new_logprobs.logprobs.size)
        if self._processor.log_stats:
            self._note_times(self._processor.request_states[step.request_id].stats, output)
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

    async def with_prompt_logprobs(self, outputs: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
        """Adds the prompt's logprobs to the outputs. They are decoded once for all choices, in the reader's thread."""
        processor: LogprobsProcessor | None = None
        async for output in outputs:
            if output.prompt_logprobs and self._first and self._first.HasField("input_logprobs"):
                if processor is None:
                    processor = LogprobsProcessor.from_new_request(self._tokenizer, self._request)
                    tensors = LogprobsTensors(*logprob_columns(self._first.input_logprobs))
                    processor.update_from_output(EngineCoreOutput("", [], new_prompt_logprobs_tensors=tensors))
                output.prompt_logprobs = processor.prompt_logprobs
            yield output

    def _note_times(self, stats: RequestStateStats, output: Output) -> None:
        """Uses the router's clock, since a request may run on several engines."""
        stats.last_token_ts = now = time.monotonic()
        stats.num_generation_tokens += len(output.token_ids)
        if not stats.first_token_ts:
            stats.queued_ts, stats.first_token_ts = self._made_at, now
            stats.scheduled_ts = max(self._made_at, now - (self._first or output).usage.first_token_seconds)

    def _describe_prompt(self, step: EngineCoreOutput, output: Output) -> None:
        """The prompt was computed once, so what the very first output says of it goes for every choice."""
        self._first = first = self._first or output
        self._unstarted.remove(output.choice)
        step.prefill_stats = PrefillStats(
            num_cached_tokens=first.usage.cached_tokens, num_cache_creation_tokens=first.usage.cache_written_tokens
        )


def _prompt_end(request: EngineCoreRequest, tokenizer: Any) -> list[int]:
    """Returns the prompt's last tokens, cut at both ends to whole characters.

    If their text ended in U+FFFD, the fast detokenizer would take all of it for the start of the answer. A cut first
    character has that effect too, where a tokenizer decodes a run of byte tokens as a whole.
    """
    tokens: list[int] = request.prompt_token_ids[-_PRIMING_TOKENS:]
    if not uses_fast_detokenizer(tokenizer):
        return tokens
    decode, skips_special = tokenizer.backend_tokenizer.decode, request.sampling_params.skip_special_tokens
    for cut_last, cut_first in itertools.product(range(_MOST_TOKENS_IN_CHARACTER), repeat=2):
        kept = tokens[cut_first : len(tokens) - cut_last]
        if not decode(kept, skips_special).endswith("\ufffd"):
            return kept
    return []


def _plain_delta(state: RequestState, text: str, token_ids: list[int]) -> RequestOutput:
    choice = CompletionOutput(0, text, token_ids, None, None)
    # Given None for the prompt's text, which only a first output needs, a handler would look for it at every token.
    delta = RequestOutput(state.external_req_id, state.prompt or "", state.prompt_token_ids, None, [choice], False)
    delta.lora_request = state.lora_request
    delta.num_cached_tokens = state.num_cached_tokens
    delta.num_cache_creation_tokens = state.num_cache_creation_tokens
    return delta
