"""The limits on a call that can only be checked while it runs."""

from collections import Counter

from baton.common.environment import flag_name
from baton.common.errors import RequestError
from baton.common.settings import Limits


def past_limit(limits: Limits, name: str, what: str, *, status: int = 400, param: str | None = None) -> RequestError:
    return RequestError(status, f"{what} is past the limit: {flag_name(name)} is {getattr(limits, name)}", param=param)


class Budget:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._spent: Counter[str] = Counter()

    def spend_on_tokenizing(self, tokens: int) -> None:
        self._spend("max_request_tokens", "the number of prompt tokens", tokens)

    def spend_on_prompt(self, tokens: int, choices: int) -> None:
        self._spend("max_request_tokens", "the number of prompt tokens times n", tokens * choices)

    def spend_on_reply(self, tokens: int) -> None:
        self._spend("max_request_tokens", "the number of tokens in a reply that is not streamed", tokens)

    def spend_on_logprobs(self, values: int) -> None:
        self._spend("max_logprob_values", "the number of logprobs in one reply or event", values)

    def spend_on_pooled(self, values: int) -> None:
        self._spend("max_pooled_values", "the number of values in one reply", values)

    def _spend(self, name: str, what: str, amount: int) -> None:
        self._spent[what] += amount
        if self._spent[what] > getattr(self._limits, name):
            raise past_limit(self._limits, name, what)
