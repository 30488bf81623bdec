"""Holds a team to its requests a minute, and to its requests at once."""

import asyncio
import hashlib
import secrets

from baton.common.errors import RequestError
from baton.common.tasks import Tasks
from baton.router.request.caller import Caller
from baton.state import request_slots
from baton.state.request_slots import RequestSlots
from baton.state.store import Store
from baton.state.token_buckets import Bucket, TokenBuckets

_RENEWALS_PER_LEASE = 4


def half_of(limit: int | None) -> int | None:
    return limit and max(1, limit // 2)


class RequestLimits:
    def __init__(self, store: Store, tasks: Tasks) -> None:
        self._buckets = TokenBuckets(store, "request-bucket")
        self._slots = RequestSlots(store)
        self._tasks = tasks
        self._renewing: asyncio.Task[None] | None = None

    def admission(self, caller: Caller, *, leaves_half: bool = False) -> "Admission | None":
        if not (caller.requests_per_minute or caller.concurrent_requests):
            return None
        self._renewing = self._renewing or self._tasks.supervise(self._keep_renewing)
        return Admission(self._buckets, self._slots, self._tasks, caller, leaves_half)

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(request_slots.LEASE_SECONDS / _RENEWALS_PER_LEASE)
            await self._slots.renew()


class Admission:
    """One call's share of its team's limits."""

    def __init__(
        self, buckets: TokenBuckets, slots: RequestSlots, tasks: Tasks, caller: Caller, leaves_half: bool
    ) -> None:
        limit = caller.requests_per_minute
        self.bucket = Bucket(buckets, caller.label, limit, leaves_half=leaves_half) if limit else None
        self._most_at_once = half_of(caller.concurrent_requests) if leaves_half else caller.concurrent_requests
        self._slots = slots
        self._tasks = tasks
        self._caller = caller
        self._call = secrets.token_hex(8)
        self._request: str | None = None  # while it may have a slot

    async def enter(self, idempotency_key: bytes | None) -> None:
        """Raises RequestError at a limit. A call that resumes another shares its slot."""
        name, most = self._caller.label, self._most_at_once
        if most:
            self._request = hashlib.sha256(idempotency_key).hexdigest()[:32] if idempotency_key else self._call
            if not await self._slots.take(name, most, self._request, self._call):
                if self.bucket:
                    await self.bucket.draw(0, may_overdraw=True)  # for the headers
                raise RequestError(429, f"the key {name!r} has {most} requests at once", retry_after=1)
        if self.bucket and not await self.bucket.draw(1, may_overdraw=False):
            message = f"the key {name!r} has {self.bucket.limit} requests a minute"
            raise RequestError(429, message, retry_after=self.bucket.seconds_until(1))

    async def leave(self) -> None:
        """Only the first call counts. A cancel does not stop it."""
        request, self._request = self._request, None
        if request:
            await asyncio.shield(self._tasks.spawn(self._slots.free(self._caller.label, request, self._call)))
