"""Compares two workers. To continue each other's token logs some fields must match, and to share KV all must."""

import hashlib
from collections.abc import Iterable

from baton.v1.types_pb2 import EngineInfo, Fingerprint

# These shape the answer. The other fields only shape how KV lies in memory.
_LOG_FIELDS = (
    "protocol_version",
    "model",
    "revision",
    "dtype",
    "kv_dtype",
    "max_model_len",
    "quantization",
    "settings",
)


def model_version(info: EngineInfo, rollout: str | None) -> str:
    """Names a model's files and the rollout of its flags. Workers of different versions never share a request."""
    parts = info.fingerprint.model, info.fingerprint.revision, info.text_files, rollout or ""
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()[:8]


def log_part(fingerprint: Fingerprint) -> Fingerprint:
    return Fingerprint(**{name: getattr(fingerprint, name) for name in _LOG_FIELDS})


def log_difference(theirs: Fingerprint, ours: Fingerprint, *, partial: bool = False) -> str | None:
    """Why the other worker cannot continue our logs, or None. `partial` skips the fields that are empty in `ours`."""
    return _first_difference(theirs, ours, (name for name in _LOG_FIELDS if getattr(ours, name) or not partial))


def kv_difference(theirs: Fingerprint, ours: Fingerprint) -> str | None:
    """Why we cannot read the other worker's KV, or None."""
    if theirs == ours:
        return None
    return log_difference(theirs, ours) or _first_difference(theirs, ours, Fingerprint.DESCRIPTOR.fields_by_name)


def _first_difference(theirs: Fingerprint, ours: Fingerprint, names: Iterable[str]) -> str | None:
    for name in names:
        found, wanted = getattr(theirs, name), getattr(ours, name)
        if found == wanted:
            continue
        if name != "settings":
            return f"{name} is {found!r}, not {wanted!r}"
        flag = min(flag for flag in {*found, *wanted} if found.get(flag) != wanted.get(flag))
        return f"{flag} is {found.get(flag, 'unset')}, not {wanted.get(flag, 'unset')}"
    return None
