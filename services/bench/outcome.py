"""What the client saw of one request."""

import msgspec


class Outcome(msgspec.Struct, omit_defaults=True):
    prompt_tokens: int
    # When it was due, on the schedule's clock.
    sent_seconds: float = 0.0
    # How far behind its schedule the load generator sent it. Counted in the times below.
    late_seconds: float = 0.0
    # The time until every choice had its first token.
    first_token_seconds: float | None = None
    total_seconds: float = 0.0
    # One list for each choice.
    gaps_seconds: list[list[float]] = []
    output_tokens: int = 0
    server_prompt_tokens: int | None = None
    error: str | None = None
    cached_tokens: int | None = None  # if the server says

    @property
    def all_gaps_seconds(self) -> list[float]:
        return [gap for choice in self.gaps_seconds for gap in choice]
