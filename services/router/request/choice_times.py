"""Feeds vLLM's series, which count each choice as a request, with the times that a client sees."""

import time

from baton.common.metrics import never_fails
from baton.router.metrics import VllmSeries
from baton.v1.types_pb2 import Output, TokenLog


class ChoiceTimes:
    def __init__(self, series: VllmSeries | None, arrived: float, log: TokenLog, *, is_timed: bool) -> None:
        self._is_timed = is_timed
        self._series = series
        self._arrived = self._started = arrived
        self._log = log
        self._first_outputs: dict[int, float] = {}
        self._longest = 0

    @never_fails
    def note_first(self, output: Output) -> None:
        if not self._series:
            return
        now = time.monotonic()
        if not self._first_outputs:
            self._started = max(self._arrived, now - output.usage.first_token_seconds)
            self._series.prompt_tokens += len(self._log.prompt_token_ids)
        self._first_outputs[output.choice] = now
        if self._is_timed:
            self._series.observe(time_to_first_token_seconds=now - self._arrived)

    @never_fails
    def note_last(self, output: Output, tokens: int, *, is_last_choice: bool) -> None:
        if not self._series:
            return
        now, started, log = time.monotonic(), self._started, self._log
        first = self._first_outputs.get(output.choice, started)  # a resumed choice had its first on another router
        self._series.successes[output.finish_reason or "stop"] += 1
        if not self._is_timed:
            return
        self._series.observe(
            e2e_request_latency_seconds=now - self._arrived,
            request_queue_time_seconds=started - self._arrived,
            request_prefill_time_seconds=first - started,
            request_decode_time_seconds=now - first,
            request_inference_time_seconds=now - started,
            request_time_per_output_token_seconds=(now - first) / max(1, tokens - 1),
            request_prompt_tokens=len(log.prompt_token_ids),
            request_generation_tokens=tokens,
            request_params_max_tokens=log.max_tokens,
        )
        self._longest = max(self._longest, tokens)
        if is_last_choice:
            self._series.observe(request_max_num_generation_tokens=self._longest, request_params_n=len(log.choices))
