"""What the router knows of vLLM's API layer. Loads without vLLM."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from starlette.types import ASGIApp

from baton.common.budget import Budget
from baton.common.errors import RequestError
from baton.v1.types_pb2 import Adapter, Fingerprint, Output, TokenLog


class Decoded(Protocol):
    """Text and tokens in the form that the API layer streams."""

    finished: bool


class Decoder(Protocol):
    """Detokenizes one prompt's outputs."""

    def decode(self, output: Output, token_ids: list[int]) -> tuple[Decoded | None, bool]:
        """Returns what to pass on, if anything, and whether a stop string has ended the choice.

        It removes from `token_ids` those that came after the stop string, which the reply does not count.
        """

    def merge(self, earlier: Decoded, later: Decoded) -> None:
        """Adds `later` to `earlier`, for a client that reads more slowly than the model writes."""


@dataclass(frozen=True, slots=True)
class Prompt:
    """A checked and tokenized request for one prompt."""

    log: TokenLog
    block_hashes: Callable[[int], Sequence[int]]  # by block size, equal to those in the workers' cache events
    decoder: Decoder
    has_heavy_outputs: bool = False  # decoding its outputs is too slow for the main loop


class Weight(Enum):
    """How much work a call is for the API layer, which decides where that work runs."""

    TINY = auto()  # all on the main loop, as going to a thread and back would cost more than the work
    ORDINARY = auto()  # the template and the tokenizer on vLLM's threads
    HEAVY = auto()  # vLLM's handler too, on a background loop


current_weight = ContextVar("current_weight", default=Weight.ORDINARY)


@dataclass(frozen=True, slots=True)
class Body:
    """A call's checked JSON, which the API layer finds in its scope under `BODY`."""

    fields: dict[str, Any]
    digest: str
    weight: Weight


BODY = "baton.body"

GENERATING_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
SCORING_PATHS = ("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank")
POOLING_PATHS = ("/v1/embeddings", "/v2/embed", "/pooling", "/classify", *SCORING_PATHS)


class Request(Protocol):
    """One call from a client, as the API layer sees it."""

    cache: str  # whose cached KV it may use
    budget: Budget
    mix: Adapter | None  # for a prompt that names the base model
    first_called: datetime | None  # when a resumable request first arrived, in that router's time zone

    @property
    def block_size(self) -> int:
        """The workers' block size, or 0 while there is no worker."""

    def start(self, prompt: Prompt) -> AsyncGenerator[Decoded, None]:
        """Serves the prompt until it ends or the call does."""

    def end(self, error: RequestError) -> None:
        """Answers the client with this error, whatever the API layer goes on to send."""

    def random_bits(self) -> int | None:
        """Returns 128 bits for a resumable reply's next id, the same on every router. Other replies get None."""

    def will_store(self, *, is_asked: bool) -> bool:
        """Whether its response is to be stored. Raises RequestError if it should be, and cannot."""

    async def load_response(self, response_id: str) -> bytes | None: ...

    async def save_response(self, response_id: str, response: bytes) -> None:
        """Ends the call if it fails."""


current_request: ContextVar[Request] = ContextVar("current_request")


class WorkerFlags(NamedTuple):
    """The flags for vLLM that a model's workers have."""

    flags: Sequence[str]
    is_routers_model: bool = False  # it is another version of the router's --model


class ApiLayer(Protocol):
    """vLLM's HTTP handlers for one model, over `current_request`."""

    @property
    def app(self) -> ASGIApp: ...

    @property
    def fingerprint(self) -> Fingerprint:
        """The fields of the fingerprint that a router can know without an engine."""

    @property
    def model_names(self) -> Sequence[str]: ...

    @property
    def static_adapters(self) -> Mapping[str, str] | None:
        """The paths of --lora-modules, by name. None when LoRA is off."""

    @property
    def cors(self) -> Mapping[str, Any]:
        """The arguments for Starlette's CORS middleware."""

    @property
    def docs(self) -> ASGIApp | None: ...

    @property
    def histogram_buckets(self) -> Mapping[str, Sequence[float]]:
        """The buckets of each of vLLM's histogram families. Empty when vLLM's series are off."""

    @property
    def needs_tasks(self) -> bool:
        """Whether it still waits for `take_tasks`. Only an engine knows which tasks a pooling model has."""

    def take_tasks(self, tasks: Sequence[str]) -> None: ...

    def name_version(self, version: str) -> None:
        """Adds the model's version to the `system_fingerprint` of replies."""

    def serves(self, path: str) -> bool: ...

    def with_middleware(self, app: ASGIApp) -> ASGIApp: ...

    async def model_cards(self) -> list[dict[str, Any]]:
        """Returns this model's entries for /v1/models."""

    def probe_log(self, prompt_tokens: int) -> TokenLog:
        """A request for two tokens, whose prompt no cache holds."""

    def set_adapters(self, adapters: Mapping[str, Adapter]) -> None: ...
