"""Finds what the turns of one conversation have in common, so that all of them reach the same version."""

import hashlib
import random
from typing import Any

from baton.frontend.stored_response import StoredResponse
from baton.router.core import Router
from baton.router.request.caller import Caller

_OPENING_CHARACTERS = 4096


async def conversation_point(router: Router, caller: Caller, fields: dict[str, Any]) -> float:
    """Returns a number from 0 to 1 that follows from the conversation's first message, and is random without one."""
    turns = fields.get("messages") or fields.get("input")
    previous = fields.get("previous_response_id")
    if isinstance(previous, str) and (stored := await router.responses.load(caller, previous)):
        turns = StoredResponse.decode(stored).input_items()
    opening = _opening(turns) or fields.get("user")
    if not isinstance(opening, str):
        return random.random()
    return (
        int.from_bytes(hashlib.sha256(f"{caller.name}\0{opening[:_OPENING_CHARACTERS]}".encode()).digest()[:6]) / 2**48
    )


def _opening(turns: Any) -> str | None:
    """The text of the user's first message. The system prompt is left out, since many clients put the time in it."""
    if isinstance(turns, str):
        return turns
    for turn in turns if isinstance(turns, list) else ():
        match turn:
            case {"role": "user", "content": str(text)}:
                return text
            case {"role": "user", "content": list(parts)}:
                return "".join(str(part.get("text", "")) for part in parts if isinstance(part, dict))
    return None
