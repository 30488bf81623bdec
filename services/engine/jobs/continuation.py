"""Continues a token log exactly: with the same budget, penalties and seeded draws as if this engine had begun it."""

import copy
import time
from collections.abc import Iterable
from typing import Any

from vllm.sampling_params import SamplingType
from vllm.v1.core.sched.utils import check_stop
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.request import Request

from baton.engine.jobs.choices import EARLIER_TOKENS, ChoiceState
from baton.engine.jobs.statuses import ChoiceStatus
from baton.v1.types_pb2 import Choice, Job
from baton.vllm_forms.params import engine_request


def engine_requests(job: Job, transfer_params: dict[str, Any] | None = None) -> list[EngineCoreRequest]:
    """Makes one vLLM request for each choice. Only the first one fetches KV."""
    log = job.log
    if not log.HasField("params"):
        raise ValueError("the token log has no sampling parameters; its router may be older than this worker")
    template = engine_request(log)
    template.prompt_token_ids = list(log.prompt_token_ids)
    template.arrival_time, template.priority = time.time(), log.priority
    requests = [_for_choice(template, job.job_id, choice) for choice in log.choices]
    if transfer_params:
        requests[0].sampling_params.extra_args["kv_transfer_params"] = transfer_params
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
    request.append_output_token_ids(request.sampling_params.extra_args[EARLIER_TOKENS])
    if request.num_output_tokens:
        request.prefill_stats = None  # vLLM asserts there that nothing past the prompt is cached
    if state.status is ChoiceStatus.PREFILL_ONLY:
        request.max_tokens = request.num_output_tokens + 1


def ends_choice(request: Request, max_model_len: int) -> bool:
    """Whether a prefill-only request's token also ends the choice. If so, vLLM sets the finish reason."""
    request.max_tokens = request.baton.max_tokens
    return bool(check_stop(request, max_model_len))


def drop_seeded_drafts(requests: Iterable[Request]) -> None:
    """Seeded requests do not speculate: drafts use up random draws, and differ after a log is continued."""
    for request in requests:
        if request.sampling_params.sampling_type == SamplingType.RANDOM_SEED:
            request.spec_token_ids = []
