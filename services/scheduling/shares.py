"""Shares a model's work among its callers by tokens: start-time fair queueing."""

from collections.abc import Callable, Collection
from typing import NamedTuple

_MOST_TENANTS = 4096  # past this, the usage of the oldest tenants is forgotten


class Tenant(NamedTuple):
    name: str
    weight: float = 1.0


class Shares:
    """A tenant's tag is the tokens that it has used, divided by its weight. The lowest tag goes next."""

    def __init__(self) -> None:
        self._tags: dict[str, float] = {}
        self._prefilling: dict[str, dict[object, float]] = {}  # the tag at which each of its prefills began
        self._last_start = 0.0

    def join(self, tenant: Tenant) -> None:
        """Call this when a tenant had nothing waiting. Idle time earns no credit: it starts level with the others."""
        now = min((next(iter(starts.values())) for starts in self._prefilling.values()), default=self._last_start)
        if len(self._tags) > _MOST_TENANTS:
            for name in [name for name in self._tags if name not in self._prefilling][: _MOST_TENANTS // 2]:
                del self._tags[name]
        self._tags[tenant.name] = max(self._tags.get(tenant.name, now), now)

    def next(self, waiting: Collection[str], has_backlog: Callable[[], bool]) -> str | None:
        """Whose turn it is, or None if all must wait.

        An engine orders its own queue by length, so while there is a backlog and a rival, work stays here.
        """
        tags, prefilling = self._tags, self._prefilling
        first = min(waiting, key=lambda name: tags.get(name, self._last_start))
        if (len(waiting) == 1 and prefilling.keys() <= {first}) or not prefilling or not has_backlog():
            return first
        least = min(tags[name] for name in prefilling)
        behind = (name for name in waiting if name not in prefilling and tags.get(name, self._last_start) <= least)
        return min(behind, key=lambda name: tags.get(name, self._last_start), default=None)

    def begin(self, tenant: Tenant, tokens: int) -> Callable[[], None]:
        """Charges a prefill. Call the result when it has ended, in any way."""
        name, key = tenant.name, object()
        start = self._prefilling.setdefault(name, {})[key] = self._tags.setdefault(name, self._last_start)
        self._last_start = max(self._last_start, start)
        self.charge(tenant, tokens)

        def end() -> None:
            del self._prefilling[name][key]
            if not self._prefilling[name]:
                del self._prefilling[name]

        return end

    def charge(self, tenant: Tenant, tokens: int) -> None:
        self._tags[tenant.name] = self._tags.get(tenant.name, self._last_start) + tokens / tenant.weight
