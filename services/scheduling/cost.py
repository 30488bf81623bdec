"""What a worker's steps cost. The same formula serves the engine's scheduler, placement and the simulator."""

from dataclasses import asdict, dataclass

from baton.v1.types_pb2 import Cost

# Default targets, as multiples of the unloaded times.
FIRST_TOKEN_FACTOR = 5.0
GAP_FACTOR = 8.0

# A step aims well below the gap target: predictions err, and one overrun stalls every stream of its worker.
GAP_HEADROOM = 0.55
# Many streams would leave prefill nothing, so it keeps this share of the target while the step stays under the ceiling.
PREFILL_FLOOR = 0.4
GAP_CEILING = 0.75
# With no stream to protect a step may be longer, but a short prompt or a cancel still waits for its end.
SLICE_GAPS = 2.5
MAX_SLICE_SECONDS = 0.7
MIN_CHUNK_TOKENS = 16


@dataclass(frozen=True, slots=True)
class CostModel:
    """Seconds for each unit of work. `Cost` in types.proto is its wire form."""

    step: float = 0.0
    prefill_token: float = 0.0
    prefill_attention: float = 0.0
    decode_stream: float = 0.0
    decode_context_token: float = 0.0
    transfer_token: float = 0.0
    restore_token: float = 0.0

    @classmethod
    def from_proto(cls, cost: Cost) -> "CostModel":
        return cls(*(getattr(cost, name) for name in cls.__slots__))

    def to_proto(self) -> Cost:
        return Cost(**asdict(self))

    def scaled(self, factor: float) -> "CostModel":
        return CostModel(*(factor * getattr(self, name) for name in self.__slots__))

    def decode_seconds(self, streams: int, context_tokens: int) -> float:
        """One step that gives a token to each stream; `context_tokens` is their total length."""
        return self.step + streams * self.decode_stream + context_tokens * self.decode_context_token

    def prefill_seconds(self, new_tokens: int, known_tokens: int = 0) -> float:
        """What `new_tokens` add to the steps that carry them, when they follow `known_tokens`."""
        return new_tokens * (self.prefill_token + self.prefill_attention * (known_tokens + new_tokens / 2))

    def chunk_tokens(self, seconds: float, known_tokens: int) -> int:
        """The inverse of `prefill_seconds`: how many tokens fit in that time. Never too few to make progress."""
        linear = self.prefill_token + self.prefill_attention * known_tokens
        seconds = max(seconds, 0.0)
        divisor = linear + (linear**2 + 2 * self.prefill_attention * seconds) ** 0.5
        return max(MIN_CHUNK_TOKENS, int(2 * seconds / max(divisor, 1e-12)))

    def prefill_budget(self, gap_target: float, streams: int, context_tokens: int) -> float:
        """The seconds of prefill that one step may carry beside these streams."""
        if not streams:
            return min(SLICE_GAPS * max(gap_target, self.default_gap_target()), MAX_SLICE_SECONDS)
        decoding = self.decode_seconds(streams, context_tokens)
        floor = min(PREFILL_FLOOR * gap_target, GAP_CEILING * gap_target - decoding)
        return max(GAP_HEADROOM * gap_target - decoding, floor)

    def default_first_token_target(self, prompt_tokens: int) -> float:
        return FIRST_TOKEN_FACTOR * (self.step + self.prefill_seconds(prompt_tokens))

    def default_gap_target(self) -> float:
        return GAP_FACTOR * self.decode_seconds(1, 0)
