"""What is sent. A workload maps a request's position to the request, so every system gets the same ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from baton.bench.text import Passage

SHORT_PROMPT_TOKENS = 100
LONG_PROMPT_TOKENS = 1200
OUTPUT_TOKENS = 96
SYSTEM_PROMPT_TOKENS = 512
CHAT_USERS = 6
CHAT_TURNS = 4


@dataclass(frozen=True, slots=True)
class Request:
    passages: tuple[Passage, ...]
    output_tokens: int
    choices: int = 1
    # Makes it a chat: the passages are the system prompt and the user's messages, with the server's replies between.
    conversation: int | None = None

    @property
    def prompt_tokens(self) -> int:
        """The prompt's length without what a chat template adds, so that it is the same for every server."""
        replies = 0 if self.conversation is None else len(self.passages) - 2
        return sum(passage.tokens for passage in self.passages) + replies * self.output_tokens


def _short(index: int) -> Request:
    return Request((Passage(f"prompt {index}", SHORT_PROMPT_TOKENS),), OUTPUT_TOKENS)


def _mixed(index: int) -> Request:
    tokens = LONG_PROMPT_TOKENS if index % 3 == 2 else SHORT_PROMPT_TOKENS
    return Request((Passage(f"prompt {index}", tokens),), OUTPUT_TOKENS)


def _four_choices(index: int) -> Request:
    return replace(_mixed(index), choices=4)


def _chat(index: int) -> Request:
    round_number, user = divmod(index, CHAT_USERS)
    earlier_conversations, turn = divmod(round_number, CHAT_TURNS)
    conversation = earlier_conversations * CHAT_USERS + user
    messages = (Passage(f"chat {conversation} turn {number}", SHORT_PROMPT_TOKENS) for number in range(turn + 1))
    return Request((Passage("system", SYSTEM_PROMPT_TOKENS), *messages), OUTPUT_TOKENS, conversation=conversation)


WORKLOADS: dict[str, Callable[[int], Request]] = {"mixed": _mixed, "chat": _chat, "short": _short, "n4": _four_choices}
