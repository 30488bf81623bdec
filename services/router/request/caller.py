"""Who has sent a request."""

from dataclasses import dataclass

from baton.common.service_tier import ServiceTier
from baton.scheduling.shares import Tenant


@dataclass(frozen=True, slots=True)
class Caller:
    name: str  # whose records and responses it may see; a team's follows from the team's name, not from its keys
    credential: str  # owns its Idempotency-Keys: `name`, or on a router without keys a digest of the key sent
    tenant: Tenant
    label: str = "anyone"  # in metrics and records
    is_admin: bool = False
    sees_all: bool = False
    models: frozenset[str] | None = None  # None for all
    cache: str = ""  # callers with the same one share cached KV; empty for those without a key
    key_digests: tuple[str, ...] = ()  # of a team's present keys
    tokens_per_minute: int | None = None
    requests_per_minute: int | None = None
    concurrent_requests: int | None = None
    service_tier: ServiceTier = ServiceTier.DEFAULT  # its requests' default, and the best that they can get

    def may_use(self, *names: str) -> bool:
        """Whether the caller may use at least one of these models or adapters."""
        return self.models is None or not self.models.isdisjoint(names)
