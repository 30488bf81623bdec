"""Notes what happens to one request, in its record, the metrics, the trace and the log."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from baton.common.errors import RequestError
from baton.common.metrics import KV_SOURCES, never_fails
from baton.common.service_tier import ServiceTier
from baton.common.tracing import Tracer
from baton.router.fleet.failure import Against, WorkerFailure
from baton.router.metrics import RouterMetrics, VllmSeries
from baton.router.pool.outcomes import Outcomes
from baton.router.pool.reservation import Reservation
from baton.router.request.tally import Tally
from baton.router.request.targets import OwnTargets
from baton.scheduling.deadlines import default_first_token_target
from baton.state.records import FINAL_STATES, Record, Records, Score, State, Step
from baton.v1.types_pb2 import Output, Usage

logger = logging.getLogger(__name__)

_MAX_STEPS = 64
_TIMINGS = ("queue_seconds", "transfer_seconds", "prefill_seconds", "decode_seconds")


@dataclass(slots=True)
class Telemetry:
    """What the recorders of one router share."""

    metrics: RouterMetrics
    records: Records
    tracer: Tracer
    first_token_target: float | None
    requests: int = 0
    output_tokens: int = 0
    evicted_tokens: int = 0  # prompt tokens that were computed again because no cache had kept them
    recoveries: deque[dict[str, Any]] = field(default_factory=lambda: deque(maxlen=10))
    prompt_sources: Counter[str] = field(default_factory=Counter)
    _published_tokens: int = 0

    def publish_tokens(self) -> None:
        """Updates the counter at a scrape, so that no token has to take its lock."""
        self.metrics.output_tokens.inc(self.output_tokens - self._published_tokens)
        self._published_tokens = self.output_tokens


class Recorder:
    def __init__(
        self,
        telemetry: Telemetry,
        record: Record,
        tally: Tally,
        series: VllmSeries | None,
        traceparent: str,
        arrived: float,
        own_targets: OwnTargets,
    ) -> None:
        self.record = record
        self.tally = tally
        self.is_flex = record.service_tier is ServiceTier.FLEX  # then it counts in no series that tells of latency
        self.series = series
        self.own_targets = own_targets
        self.placed = asyncio.Event()
        self.on_state: Callable[[State], None] | None = None
        self.span = telemetry.tracer.start("request", traceparent, record.id)
        self.fixed_first_token_target = telemetry.first_token_target
        self._telemetry = telemetry
        self._metrics = telemetry.metrics
        self.arrived = arrived
        self._began = arrived - (time.time() - record.created) if record.timeline else arrived  # before it resumed
        self._last_output_at: float | None = None
        self._first_token_target = self._gap_target = float("inf")
        self._longest_gap = 0.0
        self._is_paused = False
        self._step("queued")

    @never_fails
    def note_placement(self, reservation: Reservation) -> None:
        record, plan = self.record, reservation.plan
        if not self.placed.is_set():
            self.placed.set()
            record.model_version = reservation.generation.report.version  # a pool that had no worker had none
            default = default_first_token_target(reservation.prefiller.load.view.cost, reservation.demand.prompt_tokens)
            self._first_token_target = self.own_targets.first_token or self.fixed_first_token_target or default
            record.timings["admission_seconds"] = waited = time.monotonic() - self.arrived
            record.timings["queue_seconds"] = record.timings.get("queue_seconds", 0.0) + waited
        if not record.output_tokens:
            record.placement = "disaggregated" if reservation.context else "local"
            record.placement_reason = plan.reason
            self._telemetry.evicted_tokens += reservation.evicted_tokens
            names = reservation.names
            record.scores = [
                Score(names[each.prefiller.slot], names[each.decoder.slot], each.misses, each.terms._asdict())
                for each in plan.best
            ]
        if reservation.context:
            record.context_worker = reservation.context.id
        self._gap_target = reservation.generation.load.view.gap_target
        self._metrics.placements.labels(plan.reason).inc()

    def note_prefiller(self, worker: str) -> None:
        if worker not in self.record.prefill_workers:
            self.record.prefill_workers.append(worker)

    def enter(self, state: State, worker: str) -> None:
        workers = self.record.generation_workers
        if state == "generating" and workers[-1:] != [worker] and len(workers) < _MAX_STEPS:
            workers.append(worker)
        self._step(state, worker)

    @never_fails
    def note_failure(self, failure: WorkerFailure) -> None:
        level = logging.INFO if failure.rule.against is Against.NOBODY else logging.WARNING
        logger.log(level, "Moving the request from %s", failure, extra={"request_id": self.record.id})
        self._metrics.recoveries.labels(failure.cause).inc()
        self._telemetry.recoveries.append(
            {"time": time.time(), "request": self.record.id, "worker": failure.worker, "cause": failure.cause}
        )
        self._step("queued", note=str(failure))

    def note_pause(self) -> None:
        """Notes a wait for the caller's own rate limit, which does not count as a gap between tokens."""
        self._is_paused = True
        self._step("queued", note="it waits for its key's tokens a minute")

    @never_fails
    def count_usage(self, usage: Usage, *, again: bool) -> None:
        record = self.record
        record.transferred_tokens += usage.transferred_tokens
        if again:
            record.transferred_tokens += usage.pulled_tokens
            self._count_recomputed(usage.computed_tokens)
            return
        record.cached_tokens += usage.cached_tokens
        record.pulled_tokens += usage.pulled_tokens
        record.restored_tokens += usage.restored_tokens
        self._metrics.prompt_tokens.inc(usage.cached_tokens + usage.computed_tokens)
        if self.is_flex:
            self._metrics.flex_prompt_tokens.inc(usage.cached_tokens + usage.computed_tokens)
        local = usage.cached_tokens - usage.pulled_tokens - usage.restored_tokens
        counts = local, usage.pulled_tokens, usage.restored_tokens, usage.computed_tokens
        for source, tokens in zip(KV_SOURCES, counts, strict=True):
            if tokens:
                self._telemetry.prompt_sources[source] += tokens
                self._metrics.prompt_sources.labels(source).inc(tokens)

    @never_fails
    def count_output(self, output: Output, tokens: int) -> None:
        now = time.monotonic()
        if self._last_output_at is None:
            self.record.timings.setdefault("first_token_seconds", now - self._began)
            if tokens and not self.is_flex:  # an embedding has no first token
                self._metrics.first_token.observe(now - self.arrived)
        elif self._is_paused:
            self._is_paused = False
        elif tokens and ((gap := now - self._last_output_at) > 1e-3 or not output.choice):  # not within one step
            if not self.is_flex:
                self._metrics.token_gap.observe(gap)
                if self.series:
                    self.series.observe_gap(gap)
            if gap > self._longest_gap:
                self._longest_gap = gap
        self._last_output_at = now
        self._telemetry.output_tokens += tokens
        if self.series:
            self.series.generation_tokens += tokens
        if output.preemptions:
            self._count_recomputed(output.recomputed_tokens, output.preemptions)
        if output.HasField("timings") and not output.choice:
            for name in _TIMINGS:
                self.record.timings[name] = self.record.timings.get(name, 0.0) + getattr(output.timings, name)

    @never_fails
    def count_spending(self, prompt_tokens: int, output_tokens: int) -> None:
        for kind, tokens in (("prompt", prompt_tokens), ("output", output_tokens)):
            self._metrics.key_tokens.labels(self.record.caller_name, self.record.model, kind).inc(tokens)

    def note_response_id(self, response_id: str) -> None:
        """Lets the record be found by the id in the reply's body."""
        if self.record.state not in FINAL_STATES:  # otherwise it is a replay
            self.record.response_id = response_id
            self._telemetry.records.save(self.record, alias=response_id)

    def note_client_id(self, client_request_id: str) -> None:
        if self.record.state not in FINAL_STATES:
            self.record.client_request_id = client_request_id
            self._telemetry.records.save(self.record, alias=client_request_id)

    def close(self, error: RequestError | None, outcomes: Outcomes) -> None:
        """Gives the request its one final state, unless it is the replay of a finished one."""
        record, phase = self.record, self.record.state
        if phase in FINAL_STATES:
            self.span.end("replayed")
            return
        outcome: State = "finished" if error is None else "cancelled" if error.status == 499 else "failed"
        record.error = str(error) if error else None
        record.timings |= {"total_seconds": time.monotonic() - self._began, "longest_gap_seconds": self._longest_gap}
        self._step(outcome)
        self._telemetry.requests += 1
        outcomes.add(record)
        self._publish("rejected" if error and error.status < 499 else outcome, phase)

    def _count_recomputed(self, tokens: int, preemptions: int = 0) -> None:
        self.record.recomputed_tokens += tokens
        self.record.preemptions += preemptions
        if not self.is_flex:
            self._metrics.recomputed_tokens.inc(tokens)
            self._metrics.preemptions.inc(preemptions)

    def _count_against_targets(self, outcome: str, phase: str) -> None:
        self._metrics.requests.labels(outcome, phase).inc()
        if self.record.timings.get("first_token_seconds", 0.0) > self._first_token_target:
            self._metrics.targets_missed.labels("first_token").inc()
        if self._longest_gap > self._gap_target:
            self._metrics.targets_missed.labels("gap").inc()

    @never_fails
    def _publish(self, outcome: str, phase: str) -> None:
        if self.is_flex:
            self._metrics.flex_requests.labels(outcome).inc()
        else:
            self._count_against_targets(outcome, phase)
        self._metrics.model_requests.labels(self.record.model, outcome).inc()
        self._metrics.version_requests.labels(self.record.model, self.record.model_version, outcome).inc()
        self._metrics.key_requests.labels(self.record.caller_name, self.record.model, outcome).inc()
        self.span.end(outcome)
        extra = {"request_id": self.record.id, "fields": {"outcome": outcome, **self.tally.taken.shown()}}
        logger.info("Request %s %s", outcome, _summary(self.record), extra=extra)

    def _step(self, state: State, worker: str | None = None, note: str | None = None) -> None:
        record = self.record
        if record.state in FINAL_STATES:
            return
        record.state = state
        del record.timeline[_MAX_STEPS - 1 :]
        record.timeline.append(Step(round(time.monotonic() - self._began, 4), state, worker, note))
        self._telemetry.records.save(record)
        if self.on_state:
            self.on_state(state)


def _summary(record: Record) -> str:
    """Describes a request for the log. It leaves out the error, which may quote the request."""
    timings = record.timings
    first = f", first token in {timings['first_token_seconds']:.2f} s" if "first_token_seconds" in timings else ""
    workers = " > ".join(filter(None, (record.context_worker, *record.generation_workers)))
    return (
        f"in {timings['total_seconds']:.2f} s{first}: {record.prompt_tokens} tokens in "
        f"({record.cached_tokens} cached), {record.output_tokens} out, on {workers or 'no worker'}"
    )
