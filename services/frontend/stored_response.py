"""The form in which a reply of the Responses API is stored. Loads without vLLM."""

import msgspec

from baton.common.errors import RequestError
from baton.frontend import input_items
from baton.frontend.input_items import Item

_VERSION = 2  # version 1 has no `items`


class StoredResponse(msgspec.Struct):
    """Its parts may be large, so each is parsed only when it is needed."""

    response: msgspec.Raw
    messages: msgspec.Raw  # vLLM's, for the next response of a chain
    items: msgspec.Raw = msgspec.Raw(b"null")
    version: int = _VERSION

    @classmethod
    def decode(cls, data: bytes) -> "StoredResponse":
        stored = msgspec.json.decode(data, type=cls)
        if stored.version > _VERSION:
            raise RequestError(503, "a newer release of Baton stored this response; ask a newer router")
        return stored

    def input_items(self) -> list[Item]:
        """Returns the input items of the whole chain of responses, the oldest first."""
        if (items := msgspec.json.decode(self.items, type=list[Item] | None)) is not None:
            return list(items)
        messages, response = msgspec.json.decode(self.messages), msgspec.json.decode(self.response)
        convert = input_items.from_harmony if are_harmony(messages) else input_items.from_chat
        return input_items.listed(convert(messages, response), response["id"])


def encode(response: Item, messages: list[Item], items: list[Item]) -> bytes:
    parts = (msgspec.Raw(msgspec.json.encode(each)) for each in (response, messages, items))
    return msgspec.json.encode(StoredResponse(*parts))  # type: ignore[arg-type]


def are_harmony(messages: list[Item]) -> bool:
    match messages:
        case [{"content": [{"type": "system_content"}, *_]}, *_]:
            return True
    return False
