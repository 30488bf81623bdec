"""Who has sent a request."""

from dataclasses import dataclass

from baton.scheduling.shares import Tenant


@dataclass(frozen=True, slots=True)
class Caller:
    name: str  # whose records and responses it may see
    credential: str  # a digest of the key that it sent, checked or not; scopes Idempotency-Key
    tenant: Tenant
    label: str = "anyone"  # in metrics and records
    is_admin: bool = False
    sees_all: bool = False
    tokens_per_minute: int | None = None
    models: frozenset[str] | None = None  # None for all

    def may_use(self, *names: str) -> bool:
        """By any of the names."""
        return self.models is None or not self.models.isdisjoint(names)
