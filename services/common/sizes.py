"""Sizes in bytes, as people read and type them. A KB is 1,024 bytes."""

import re
from dataclasses import dataclass

from baton.v1.types_pb2 import EngineInfo, EngineStats

_UNITS = ("B", "KB", "MB", "GB", "TB")


def format_size(size: float) -> str:
    for unit in _UNITS:
        if round(size, 1) < 1024 or unit == _UNITS[-1]:
            break
        size /= 1024
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def parse_size(text: str) -> int:
    match = re.fullmatch(r"\s*(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])i?)?b?\s*", text, re.IGNORECASE)
    if not match:
        raise ValueError(f"{text!r} is not a size such as 512MB or 4GB")
    return int(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()))


@dataclass(frozen=True, slots=True)
class CacheBytes:
    dynamic: bool
    used: int
    held: int
    committed: int
    total: int

    @classmethod
    def of(cls, info: EngineInfo, stats: EngineStats) -> "CacheBytes":
        tokens = (stats.kv_used_tokens, stats.kv_held_tokens, stats.kv_committed_tokens, info.kv_total_tokens)
        return cls(info.kv_dynamic, *(count * info.kv_bytes_per_token for count in tokens))

    def describe(self) -> str:
        if self.dynamic:
            return f"Cache usage dynamic {format_size(self.committed)}"
        return f"Cache usage static {self.used / max(self.total, 1):.1%} of {format_size(self.total)}"
