"""A worker's claim to the room that it shares with other models. `cli/room.py` is the other end."""

import asyncio
import time

from baton.common.errors import StartError
from baton.common.network import connect_to_own_process
from baton.common.settings import WorkerSettings
from baton.scheduling.room import QUIET_SECONDS

# A worker that has been woken counts as in use for this long, or until the request that woke it arrives.
_AWAITED_SECONDS = 5.0


class RoomClaim:
    """Without --room-socket there is always room."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._writer: asyncio.StreamWriter | None = None
        self._leaving: asyncio.Task[bytes] | None = None
        self._used_at = 0.0

    @property
    def must_leave(self) -> bool:
        return bool(self._leaving and self._leaving.done())

    async def take(self) -> None:
        """Returns once the engine may load. Always call `give_back` afterwards."""
        if not self._settings.room_socket:
            return
        try:
            reader, self._writer = await connect_to_own_process(f"\0{self._settings.room_socket}")
        except OSError:
            raise StartError("no `baton up` listens on --room-socket") from None
        self._writer.write(f"{self._settings.id}\n".encode())
        if not await reader.readline():
            raise StartError("`baton up` does not know this worker")
        self._leaving = asyncio.create_task(reader.readline())

    def note_loaded(self, at: float, *, is_awaited: bool) -> None:
        self._used_at = at
        self._tell(at + _AWAITED_SECONDS * is_awaited)

    def note_use(self, at: float | None) -> None:
        """`at` is when the worker was last busy, or None while it is."""
        if at != self._used_at:
            self._used_at = at or time.monotonic()
            self._tell(self._used_at)

    def note_job(self, at: float) -> None:
        """Until the next `note_use`, a worker that has been idle would still seem so, and might be told to sleep."""
        if at - self._used_at > QUIET_SECONDS / 2:
            self.note_use(at)

    def give_back(self) -> None:
        if self._leaving:
            self._leaving.cancel()
        if self._writer:
            self._writer.close()
        self._writer = self._leaving = None

    def _tell(self, used_at: float) -> None:
        if self._writer and not self._writer.transport.get_write_buffer_size():
            self._writer.write(f"{used_at}\n".encode())
