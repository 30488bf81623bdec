"""Sizes in bytes, as people read and type them. A KB is 1,024 bytes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from baton.v1.types_pb2 import EngineInfo, EngineStats, TierUse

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
    tiers: Sequence[TierUse] = ()

    @classmethod
    def of(cls, info: EngineInfo, stats: EngineStats) -> "CacheBytes":
        tokens = (stats.kv_used_tokens, stats.kv_held_tokens, stats.kv_committed_tokens, info.kv_total_tokens)
        used, held, committed, total = (count * info.kv_bytes_per_token for count in tokens)
        return cls(info.kv_dynamic, used, held, committed, total, stats.tiers)

    def describe(self) -> str:
        own = (
            f"dynamic {format_size(self.committed)}"
            if self.dynamic
            else f"static {format_share(self.used, self.total)}"
        )
        tiers = "".join(f", {tier.name} {format_share(tier.used_bytes, tier.total_bytes)}" for tier in self.tiers)
        return f"Cache usage {own}{tiers}"


def format_share(used: int, total: int) -> str:
    return f"{used / max(total, 1):.1%} of {format_size(total)}"
