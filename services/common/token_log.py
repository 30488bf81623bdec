"""Small operations on token logs that the router and the workers must agree on."""

import hashlib
from array import array

from baton.v1.types_pb2 import TokenLog

PROTOCOL_VERSION = 1
# Raise it with each field of TokenLog that a worker must not ignore. Workers go on reading the older forms.
LOG_VERSION = 2


def leading_tokens(log: TokenLog) -> int:
    """The length of the leading choice, prompt included."""
    return len(log.prompt_token_ids) + len(log.choices[0].output_token_ids)


def token_digest(log: TokenLog, token_count: int) -> bytes:
    """Binds a handle to one request, and to the first `token_count` tokens of its leading choice."""
    tokens = array("I", log.prompt_token_ids)
    tokens.extend(log.choices[0].output_token_ids)
    return hashlib.sha256(log.request_id.encode() + tokens[:token_count].tobytes()).digest()
