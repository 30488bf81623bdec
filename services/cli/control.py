"""How `baton scale` and a running `baton up` talk: one line each way, on a socket that only their user may use."""

import os
import socket
import struct

import msgspec

from baton.common.settings import Role

_CREDENTIALS = struct.Struct("3i")


class Order(msgspec.Struct):
    model: str | None  # the first, if None
    counts: dict[Role, int]
    add_model: str | None = None


class Answer(msgspec.Struct):
    error: str | None = None
    workers: list[str] = []


def control_address(port: int) -> str:
    return f"\0baton-up-{os.getuid()}-{port}"


def is_own_user(connection: socket.socket) -> bool:
    """An abstract socket has no file, and so no permissions."""
    _, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(user == os.getuid())
