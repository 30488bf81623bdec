"""Compares two servers' answers, streamed or not."""

import pytest

from harness.events import Event

_PER_REPLY = ("id", "created", "system_fingerprint", "prompt_tokens_details", "text_offset")


def comparable(value):
    """Without ids and times. Logprobs may differ in their last digits, as sums in a batch are ordered otherwise."""
    if isinstance(value, dict):
        fields = {name: comparable(each) for name, each in value.items() if name not in _PER_REPLY}
        if "rank" in fields:  # those digits can also swap two unlikely tokens
            fields["rank"] = pytest.approx(fields["rank"], rel=0.01)
        return fields
    if isinstance(value, list):
        return list(map(comparable, value))
    return pytest.approx(value, abs=2e-3) if isinstance(value, float) else value


def plain(value):
    """The other side of a comparison."""
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items() if name not in _PER_REPLY}
    return list(map(plain, value)) if isinstance(value, list) else value


def joined(events: list[Event]) -> dict:
    """A stream's content by choice, however it was cut into events."""
    assert events[-1].data is None, "the stream did not end in [DONE]"
    whole: dict = {}
    for event in events[:-1]:
        assert "error" not in event.data, event.data
        whole["usage"] = event.data.get("usage") or whole.get("usage")
        for choice in event.data["choices"]:
            _extend(whole.setdefault(choice["index"], {}), choice)
    return whole


def _extend(whole: dict, part: dict) -> None:
    for name, value in part.items():
        if name == "tool_calls":
            value = {call["index"]: call for call in value or ()}
        if isinstance(value, dict):
            _extend(whole.setdefault(name, {}), value)
        elif isinstance(value, str | list) and name in whole:
            whole[name] += value
        elif value is not None:
            whole[name] = list(value) if isinstance(value, list) else value
