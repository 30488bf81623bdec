"""Prompt text of a known length, made without a tokenizer."""

import hashlib
from dataclasses import dataclass

# With its leading space, each is one token in the common BPE vocabularies.
_VOCABULARY = (
    "the of and to in is that for it as was with be by on not he this are or his from at which but have an had they "
    "you were their one all we can her has there been if more when will would who so no time water house world "
    "people day work life hand part place year city book light name"
)
_WORDS = [f" {word}" for word in _VOCABULARY.split()]
_WORD_OF_BYTE = [_WORDS[byte % len(_WORDS)] for byte in range(256)]


@dataclass(frozen=True, slots=True)
class Passage:
    """A run of tokens. Two passages share text only when both their key and their salt are equal."""

    key: str
    tokens: int

    def text(self, salt: bytes) -> str:
        stream = hashlib.shake_128(salt + self.key.encode()).digest(self.tokens)
        return "".join([_WORD_OF_BYTE[byte] for byte in stream])
