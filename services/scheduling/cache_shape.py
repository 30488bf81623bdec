"""How much of a worker's cache a sequence takes, and what a hit on it needs."""

import math
from typing import NamedTuple

from baton.v1.types_pb2 import EngineInfo

# Only whole blocks are reused, so each turn of a chat computes half a block again. vLLM's default on CPUs is 128, and
# its kernels are as fast with 32.
CPU_BLOCK_SIZE = 32


class Part(NamedTuple):
    """`CachePart` in types.proto. A window has a `most_tokens`, and a recurrent state has both limits."""

    weight: float = 1.0
    least_tokens: int = 0
    most_tokens: int = 0


class CacheShape(NamedTuple):
    block_size: int
    parts: tuple[Part, ...] = (Part(),)
    hit_blocks: int = 0  # `kv_hit_blocks` in types.proto

    @classmethod
    def of(cls, info: EngineInfo) -> "CacheShape":
        parts = tuple(Part(part.weight, part.least_tokens, part.most_tokens) for part in info.kv_parts)
        return cls(info.fingerprint.block_size or 1, parts or (Part(),), info.kv_hit_blocks)

    def room(self, prompt_tokens: int, output_tokens: int = 0, choices: int = 1) -> int:
        """The cache tokens that a prompt and its choices take. In full attention, choices share its whole blocks."""
        shared = prompt_tokens - prompt_tokens % self.block_size
        own = -(-(prompt_tokens - shared + output_tokens) // self.block_size) * self.block_size
        room = 0.0
        for weight, least, most in self.parts:
            room += weight * (choices * min(max(shared + own, least), most) if most else shared + choices * own)
        return math.ceil(room)
