"""The messages of `baton update`. They reach `baton up` on its control socket, directly or through a router."""

import os
from typing import Annotated, Literal

import msgspec

# How long a version that is being replaced may go on with its requests. The chart's grace period has this number too.
FINISH_SECONDS = 1800


class UpdateRequest(msgspec.Struct, tag=True, forbid_unknown_fields=True):
    name: str
    action: Literal["update", "promote", "undo"] = "update"
    source: str | None = None  # None keeps the present one
    flags: list[str] = []
    canary: Annotated[float, msgspec.Meta(ge=0, le=100)] | None = None


class UpdateEvent(msgspec.Struct):
    """One line of the reply. An update has taken effect if, and only if, one of them is `committed`."""

    status: Literal["working", "committed", "failed"]
    message: str


def control_address(port: int) -> str:
    return f"\0baton-up-{os.getuid()}-{port}"
