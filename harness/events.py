"""Reads server-sent events."""

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class Event:
    id: str | None
    data: dict | None  # None for [DONE]


class EventParser:
    def __init__(self) -> None:
        self._id = None

    def take(self, line: str) -> Event | None:
        name, _, value = line.partition(": ")
        if name == "id":
            self._id = value
        if name != "data":
            return None
        event, self._id = Event(self._id, None if value == "[DONE]" else json.loads(value)), None
        return event


def parse_events(text: str) -> list[Event]:
    return list(filter(None, map(EventParser().take, text.split("\n"))))


def token_ids(events: list[Event], index: int = 0) -> list[int]:
    choices = (choice for event in events if event.data for choice in event.data.get("choices", ()))
    return [token for choice in choices if choice["index"] == index for token in choice["token_ids"] or ()]
