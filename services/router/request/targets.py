"""A request's own latency targets, from llm-d's headers."""

from collections.abc import Mapping
from typing import Annotated, NamedTuple

import msgspec

from baton.common.errors import RequestError

_HEADERS = (b"x-llm-d-slo-ttft-ms", b"x-llm-d-slo-tpot-ms")
_MOST_MILLISECONDS = 86_400_000
_Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=_MOST_MILLISECONDS)]


class OwnTargets(NamedTuple):
    """A request's targets, in seconds."""

    first_token: float | None = None
    pace: float | None = None  # the mean time for each later token


NO_TARGETS = OwnTargets()


def own_targets(headers: Mapping[bytes, bytes]) -> OwnTargets:
    return OwnTargets(*(_seconds(name, headers[name]) if name in headers else None for name in _HEADERS))


def _seconds(name: bytes, value: bytes) -> float | None:
    """0 stands for no target."""
    try:
        milliseconds: float = msgspec.convert(value.strip().decode("latin-1"), _Milliseconds, strict=False)
    except msgspec.ValidationError:
        raise RequestError(400, f"{name.decode()} must be a number from 0 to {_MOST_MILLISECONDS}") from None
    return milliseconds / 1000 or None
