"""Checks a holder's reply, before anything is fetched from it."""

from collections.abc import Sequence

from baton.common.fingerprint import kv_difference
from baton.common.token_log import leading_tokens, token_digest
from baton.router.fleet.failure import WorkerFailure
from baton.v1 import types_pb2 as pb
from baton.v1.context_pb2 import PinResponse, PrefillResponse

FINISH_REASONS = ("", "stop", "length", "repetition")


def checked_results(reply: PrefillResponse, job: pb.Job, worker: str) -> Sequence[pb.Output]:
    """Checks the reply's outputs and returns them. It skips the params, which a finished request does not need."""

    def require(condition: bool, problem: str) -> None:
        if not condition:
            raise WorkerFailure(worker, pb.FAILURE_CODE_BAD_REPLY, f"Prefill's {problem}")

    if reply.HasField("failure"):
        raise WorkerFailure(worker, reply.failure.code, reply.failure.message)
    choices = job.log.choices
    require(len(reply.results) == len(choices), f"results has {len(reply.results)} entries, not {len(choices)}")
    for position, (result, choice) in enumerate(zip(reply.results, choices, strict=True)):
        field = f"results[{position}]"
        require(result.job_id == job.job_id, f"{field}.job_id is another job's")
        require(result.choice == choice.index, f"{field}.choice is {result.choice}, not {choice.index}")
        require(len(result.token_ids) == 1, f"{field}.token_ids has {len(result.token_ids)} tokens, not 1")
        require(result.finish_reason in FINISH_REASONS, f"{field}.finish_reason is unknown")
    return reply.results


def verified_params(
    reply: PrefillResponse | PinResponse, job: pb.Job, worker: str, sender: pb.EngineInfo, reader: pb.EngineInfo
) -> pb.DisaggregatedParams:
    """Checks the params, and returns them for the reader. The holder checks later that the handle is still unused."""
    method = "Prefill" if isinstance(reply, PrefillResponse) else "Pin"

    def require(condition: bool, problem: str, code: pb.FailureCode.ValueType = pb.FAILURE_CODE_BAD_REPLY) -> None:
        if not condition:
            raise WorkerFailure(worker, code, f"{method}'s disaggregated_params{problem}")

    require(reply.HasField("disaggregated_params"), " is missing")
    params, log, bad_handle = reply.disaggregated_params, job.log, pb.FAILURE_CODE_BAD_HANDLE
    handle = params.handle
    require(params.request_type == pb.REQUEST_TYPE_CONTEXT_ONLY, ".request_type is not CONTEXT_ONLY")
    require(params.context_request_id == job.job_id, ".context_request_id is missing or another job's")
    require(params.disaggregated_request_id == log.request_id, ".disaggregated_request_id is missing or another's")
    if isinstance(reply, PrefillResponse):
        require(params.first_token.token_ids == reply.results[0].token_ids, ".first_token differs from results[0]")
        fits = handle.token_count == leading_tokens(log)
    else:
        fits = 0 < handle.token_count < leading_tokens(log)
    require(bool(handle.opaque), ".handle is missing")
    require(handle.expires_in_seconds > 0, ".handle has expired", bad_handle)
    require(params.incarnation == sender.incarnation, ".incarnation is not the worker's present one", bad_handle)
    bound = fits and handle.token_digest == token_digest(log, handle.token_count)
    require(bound, ".handle is bound to another prompt", bad_handle)
    mismatch = kv_difference(params.fingerprint, reader.fingerprint)
    require(mismatch is None, f".fingerprint.{mismatch}", bad_handle)
    params.request_type = pb.REQUEST_TYPE_GENERATION_ONLY
    return params
