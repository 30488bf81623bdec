"""A simulated request, and what became of it."""

from dataclasses import dataclass

from baton.scheduling.placement import Plan
from baton.scheduling.views import Demand


@dataclass(frozen=True, slots=True)
class Request:
    arrival_seconds: float
    prompt_tokens: int
    output_tokens: int
    # Hashes of the prompt's whole blocks, then of any that the reply completes and a later prompt quotes.
    blocks: tuple[int, ...] = ()
    choices: int = 1
    priority: int = 0
    conversation: int | None = None  # as in a trace


@dataclass(slots=True, eq=False)
class Job:
    """A request on its way through the fleet. Times are on the simulation's clock."""

    request: Request
    demand: Demand
    arrived_at: float = 0.0
    plan: Plan | None = None  # stays None if the request can never fit
    cached_tokens: int = 0
    pulled_tokens: int = 0
    restored_tokens: int = 0
    transferred_tokens: int = 0
    first_token_at: float | None = None  # None until the client has it
    longest_gap: float = 0.0
    finished_at: float | None = None

    @property
    def first_token_seconds(self) -> float | None:
        return None if self.first_token_at is None else self.first_token_at - self.arrived_at
