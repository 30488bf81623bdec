"""The engine's end of the socket pair: messages, each after its length."""

import math
import select
import socket
import struct

HEADER = struct.Struct("<I")


def frame(message: bytes) -> bytes:
    return HEADER.pack(len(message)) + message


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, message: bytes) -> None:
        self._connection.sendall(frame(message))

    def receive(self, most_bytes: float = math.inf) -> bytes:
        """Raises EOFError once the other end has gone."""
        (size,) = HEADER.unpack(self._read(HEADER.size))
        if size > most_bytes:
            raise ConnectionError(f"a message of {size} bytes is too long")
        return self._read(size)

    def receive_all(self, wait_seconds: float) -> list[bytes]:
        """Every message that has arrived, after waiting at most this long for the first."""
        messages: list[bytes] = []
        while self._poller.poll(0 if messages else wait_seconds * 1000):
            messages.append(self.receive())
        return messages

    def _read(self, size: int) -> bytes:
        parts: list[bytes] = []
        while size:
            if not (part := self._connection.recv(size)):
                raise EOFError
            parts.append(part)
            size -= len(part)
        return b"".join(parts)
