"""The holder's side of a pin: the lease on its handle."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass


class BadHandle(Exception):
    pass


@dataclass(slots=True)
class _Lease:
    token_digest: bytes
    expiry: asyncio.TimerHandle
    claimant: str = ""


class Handles:
    """A handle has one reader. Its blocks stay until that reader is done, or stops renewing."""

    def __init__(self, lease_seconds: float, free: Callable[[str], None], on_expiry: Callable[[], None]) -> None:
        self.lease_seconds = lease_seconds
        self._free = free
        self._on_expiry = on_expiry
        self._leases: dict[str, _Lease] = {}

    def __len__(self) -> int:
        return len(self._leases)

    def hold(self, name: str, token_digest: bytes) -> None:
        self._leases[name] = _Lease(token_digest, self._timer(name))

    def claim(self, name: str, claimant: str, token_digest: bytes) -> None:
        lease = self._leases.get(name)
        if lease is None:
            raise BadHandle("the handle has expired or been used")
        if not claimant or lease.claimant not in ("", claimant):
            raise BadHandle("the handle has another reader")
        if lease.token_digest != token_digest:
            raise BadHandle("the handle belongs to another prompt")
        lease.expiry.cancel()
        lease.claimant, lease.expiry = claimant, self._timer(name)

    def release(self, name: str, claimant: str = "") -> None:
        lease = self._leases.get(name)
        if lease and lease.claimant in ("", claimant):
            self._leases.pop(name).expiry.cancel()
            self._free(name)

    def _timer(self, name: str) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self.lease_seconds, self._expire, name)

    def _expire(self, name: str) -> None:
        self.release(name, self._leases[name].claimant)
        self._on_expiry()
