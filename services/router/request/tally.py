"""Counts what one call adds to the usage ledger."""

import time

from baton.state.records import Record
from baton.state.usage import Entry


class Tally:
    """A request and each of its prompts count at their first output, so no retry, move or resume counts them again."""

    def __init__(self, record: Record, *, has_stored_outputs: bool) -> None:
        self.output_tokens = 0  # like the three below, only those that have not been taken yet
        self._requests = self._input_tokens = self._cached_tokens = 0
        self._has_begun = has_stored_outputs
        self._record = record
        self._day = time.strftime("%Y-%m-%d", time.gmtime(record.created))
        self._taken = self._entry()

    @property
    def taken(self) -> Entry:
        return self._entry(*self._taken.counts)

    def count_prompt(self, tokens: int, cached_tokens: int) -> None:
        self._requests += not self._has_begun
        self._has_begun = True
        self._input_tokens += tokens
        self._cached_tokens += cached_tokens

    def take(self) -> Entry | None:
        """Returns what has been counted since the last time. The taker must get it into the ledger."""
        if not (self._input_tokens or self.output_tokens):
            return None
        entry = self._entry(self._requests, self._input_tokens, self._cached_tokens, self.output_tokens)
        self._requests = self._input_tokens = self._cached_tokens = self.output_tokens = 0
        self._taken.add(entry)
        return entry

    def withdraw(self, entry: Entry) -> None:
        """Notes that what was taken will not be in the ledger after all."""
        self._taken.add(entry, sign=-1)

    def _entry(self, *counts: int) -> Entry:
        record = self._record
        team, model = record.caller_name or "", record.model or ""
        return Entry(self._day, record.caller, team, model, record.model_version, record.service_tier, *counts)
