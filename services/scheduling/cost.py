"""What a worker's steps cost. The same formula serves the engine's scheduler, placement and the simulator."""

from dataclasses import asdict, dataclass

from baton.v1.types_pb2 import Cost

# Commands, cancels and new prompts wait for the end of a step, so one without streams is no longer than this.
MAX_SLICE_SECONDS = 0.7
# A fit that overestimates prefill makes chunks small. Below this size, their times could never correct the fit.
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
    peer_token: float = 0.0  # for each token of the other ranks that run the step together with this one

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
        """The inverse of `prefill_seconds`: how many tokens fit in that time, and at least `MIN_CHUNK_TOKENS`."""
        linear = self.prefill_token + self.prefill_attention * known_tokens
        seconds = max(seconds, 0.0)
        divisor = linear + (linear**2 + 2 * self.prefill_attention * seconds) ** 0.5
        return max(MIN_CHUNK_TOKENS, int(2 * seconds / max(divisor, 1e-12)))
