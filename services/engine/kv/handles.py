"""The opaque part of a handle: the NIXL connector's `kv_transfer_params`, with two keys of Baton's."""

from typing import Any

import msgspec

_ADAPTER_REVISION = "baton_adapter_revision"
_OF_PREFIX = "baton_pinned"


def encode_handle(transfer: dict[str, Any], adapter_revision: str, *, of_prefix: bool) -> bytes:
    """`of_prefix` tells cached blocks from those of a hand-off, for the reader's usage counts."""
    return msgspec.msgpack.encode(transfer | {_ADAPTER_REVISION: adapter_revision, _OF_PREFIX: of_prefix})


def transfer_params(handle: bytes, adapter_revision: str) -> dict[str, Any] | None:
    """Returns None if there is no handle, or if its holder has another revision of the adapter."""
    if not handle:
        return None
    transfer: dict[str, Any] = msgspec.msgpack.decode(handle)
    return transfer if transfer.get(_ADAPTER_REVISION, "") == adapter_revision else None


def is_of_prefix(transfer: dict[str, Any] | None) -> bool:
    return bool(transfer and transfer.get(_OF_PREFIX))
