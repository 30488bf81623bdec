"""A fetch reads the blocks that another engine has pinned. vLLM's connector does the read, and this watches it."""

from collections.abc import Collection
from dataclasses import dataclass

from vllm.v1.request import Request, RequestStatus

from baton.v1.types_pb2 import FAILURE_CODE_BAD_HANDLE, FAILURE_CODE_TRANSFER_FAILED, FailureCode


def has_unread_handle(request: Request) -> bool:
    """The connector clears this key when it begins the read."""
    return bool(request.kv_transfer_params and request.kv_transfer_params.get("do_remote_prefill"))


class FetchFailed(Exception):
    def __init__(self, code: FailureCode.ValueType, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(slots=True)
class Fetch:
    request: Request
    valid_until: float  # the end of the lease, after which the holder may overwrite the blocks
    most_seconds: float

    def has_ended(self, fetched_ids: Collection[str], now: float) -> bool:
        """Call it after each step. Blocks that arrive are used and cached only if their lease has held until now."""
        request, state = self.request, self.request.baton
        is_reading = request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
        if request.is_finished() or (state.started_at and not is_reading):
            return True  # it was stopped, or all of it was in the cache
        if now > self.valid_until:
            raise FetchFailed(FAILURE_CODE_BAD_HANDLE, "the handle's lease ran out before it was read")
        if request.request_id in fetched_ids:
            state.fetch_seconds = now - state.started_at
            return True
        if is_reading and now - state.started_at > self.most_seconds:
            raise FetchFailed(FAILURE_CODE_TRANSFER_FAILED, "the KV transfer did not end")
        return False
