"""Turns requests into the bodies that are posted."""

import os
from collections import defaultdict
from typing import Any

from baton.bench.workloads import Request


class Prompts:
    """The text of one run. Its salt is new, so no run finds another's prompts in a prefix cache."""

    def __init__(self) -> None:
        self._salt = os.urandom(16)
        self._replies: defaultdict[tuple[int, int], list[str]] = defaultdict(list)
        self._quotes: dict[tuple[int, int], str] = {}

    def reply_to(self, request: Request) -> list[str]:
        """Where the reply's text goes as it streams, for the conversation's later turns to quote."""
        if request.conversation is None:
            return []
        return self._replies[request.conversation, len(request.passages) - 1]

    def body(self, request: Request) -> dict[str, Any]:
        texts = [passage.text(self._salt) for passage in request.passages]
        if request.conversation is None:
            return {"prompt": "".join(texts)}
        messages = [{"role": "system", "content": texts[0]}]
        for turn, text in enumerate(texts[1:-1], start=1):
            reply = self._quote(request.conversation, turn)
            messages += [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]
        return {"messages": [*messages, {"role": "user", "content": texts[-1]}]}

    def _quote(self, conversation: int, turn: int) -> str:
        """Waiting for an unfinished reply would close the loop, so it is quoted as far as it has come.

        It then stays so, since a chat client never changes the history that it has sent.
        """
        return self._quotes.setdefault((conversation, turn), "".join(self._replies[conversation, turn]))
