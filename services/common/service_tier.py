"""Whether a request has latency targets, or gets only the capacity that other requests leave."""

from enum import StrEnum

from baton.common.errors import RequestError

# OpenAI's and Anthropic's names for tiers that are at least as fast as the default one.
_OTHER_NAMES = ("auto", "scale", "priority", "fast", "standard_only")


class ServiceTier(StrEnum):
    DEFAULT = "default"
    FLEX = "flex"

    def capped_by(self, ceiling: "ServiceTier") -> "ServiceTier":
        return ceiling if ceiling is ServiceTier.FLEX else self


def asked_tier(value: object) -> ServiceTier:
    """Reads the `service_tier` field of a body."""
    if value == ServiceTier.FLEX:
        return ServiceTier.FLEX
    if value in (None, ServiceTier.DEFAULT, *_OTHER_NAMES):
        return ServiceTier.DEFAULT
    raise RequestError(400, 'service_tier must be "auto", "default" or "flex"', param="service_tier")
