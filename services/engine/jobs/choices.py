"""Turns a job into vLLM requests, one for each choice, that continue its token log."""

import copy
import time
from dataclasses import dataclass, field

import msgspec
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.request import Request, RequestStatus

from baton.v1.engine_pb2 import Submit
from baton.v1.types_pb2 import Choice, Job, Timings, Usage
from baton.vllm_forms.params import engine_request

# In `extra_args`, which is the one thing of ours that reaches a model runner.
EARLIER_TOKENS = "baton_earlier_tokens"
# In a handle that comes from a pin, not from a hand-off.
PINNED = "baton_pinned"


@dataclass(slots=True)
class ChoiceState:
    """What Baton adds to a vLLM request, as its `baton` attribute."""

    job_id: str
    index: int
    max_tokens: int
    hold: bool = False
    leader: Request | None = None  # until it has gone
    leads: bool = True
    caller: str = ""
    first_token_target: float | None = None  # the router's
    own_first_token_target: float | None = None
    own_pace: float | None = None
    waiting_since: float = field(default_factory=time.monotonic)  # in the router too, or since its last preemption
    is_pulling: bool = False  # its handle is of a pin
    handed_off: bool = False  # stopped by `hold`, with more to generate
    hurried: bool = False  # has had its one step that only starts the transfer
    cached_tokens: int = 0
    transferred_tokens: int = 0
    restored_tokens: int = 0
    missed_tiers: bool = False
    restore_deadline: float | None = None  # while it waits for the disk
    adapter_revision: str = ""
    lost_tokens: int = 0  # what it had computed when it was preempted, until it runs again
    recomputed_tokens: int = 0
    reported_preemptions: int = 0
    copy_tokens: range = range(0)  # to take from the leader's blocks
    queued_at: float = field(default_factory=time.monotonic)
    started_at: float | None = None
    transfer_seconds: float | None = None
    first_output_at: float | None = None

    def take_targets(self, job: Job) -> None:
        self.caller, self.first_token_target = job.caller, job.first_token_target_seconds or None
        self.own_first_token_target, self.own_pace = job.own_first_token_seconds or None, job.own_pace_seconds or None
        self.waiting_since = self.queued_at - job.waited_seconds

    def note_preemption(self, computed_tokens: int, now: float) -> None:
        """It gets the time of a new prompt. By its first deadline it would be late, and go last."""
        self.lost_tokens, self.waiting_since, self.missed_tiers = computed_tokens, now, False

    @property
    def has_given_up_restore(self) -> bool:
        return self.restore_deadline is not None and time.monotonic() > self.restore_deadline

    def usage(self, tokens: int) -> Usage:
        """Of the log's first `tokens`."""
        local = min(self.cached_tokens, tokens)
        read = min(self.transferred_tokens, tokens - local)
        restored = min(self.restored_tokens, tokens - local - read)
        pulled = read if self.is_pulling else 0
        return Usage(
            cached_tokens=local + pulled + restored,
            pulled_tokens=pulled,
            restored_tokens=restored,
            transferred_tokens=read - pulled,
            computed_tokens=tokens - local - read - restored,
        )

    def timings(self, now: float) -> Timings:
        started, first, transfer = self.started_at or now, self.first_output_at or now, self.transfer_seconds or 0.0
        return Timings(
            queue_seconds=started - self.queued_at,
            transfer_seconds=transfer,
            prefill_seconds=max(0.0, first - started - transfer),
            decode_seconds=now - first,
        )


def shareable_tokens(request: Request) -> int:
    """How much of a choice's prompt its leader has computed, all but a last token to sample from."""
    leader = request.baton.leader
    if leader is None or leader.status == RequestStatus.FINISHED_ABORTED:
        return 0
    return int(min(leader.num_computed_tokens, request.num_prompt_tokens, request.num_tokens - 1))


def engine_requests(submit: Submit) -> list[EngineCoreRequest]:
    """The leading choice comes first. It alone reads a handle, and it alone leaves one."""
    log = submit.job.log
    template = engine_request(log)
    template.prompt_token_ids = list(log.prompt_token_ids)
    template.arrival_time, template.priority = time.time(), log.priority
    requests = [_for_choice(template, submit.job.job_id, choice) for choice in log.choices]
    transfer = msgspec.msgpack.decode(submit.handle) if submit.handle else {}
    if submit.hold:
        transfer["do_remote_decode"] = True
    if transfer:
        requests[0].sampling_params.extra_args["kv_transfer_params"] = transfer
    return requests


def _for_choice(template: EngineCoreRequest, job_id: str, choice: Choice) -> EngineCoreRequest:
    request = copy.copy(template)
    request.request_id = request.external_req_id = f"{job_id}/{choice.index}"
    request.sampling_params = params = copy.copy(template.sampling_params)
    params.n = 1
    params.extra_args = {**(params.extra_args or {}), EARLIER_TOKENS: list(choice.output_token_ids)}
    if params.seed is not None:
        params.seed = (params.seed + choice.index + 2**63) % 2**64 - 2**63  # as vLLM does, but within an int64
    if choice.index or choice.output_token_ids:
        # The prompt's logprobs came with the first token of choice 0, and asking for them forbids any reuse of KV.
        params.prompt_logprobs = None
        params.skip_reading_prefix_cache = False
    return request


def continue_log(request: Request, state: ChoiceState) -> None:
    """Makes the earlier tokens the request's own output, so that budgets and penalties count them."""
    request.baton = state
    state.is_pulling = PINNED in (request.kv_transfer_params or ())
    request.append_output_token_ids(request.sampling_params.extra_args[EARLIER_TOKENS])
    if request.num_output_tokens:
        request.prefill_stats = None  # vLLM asserts there that nothing past the prompt is cached
    if state.hold:
        request.max_tokens = request.num_output_tokens + 1
