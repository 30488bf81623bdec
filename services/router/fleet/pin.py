"""The one way that KV moves between workers: a holder pins blocks, and a reader fetches them."""

from baton.router.fleet.connection import Connection
from baton.router.fleet.verify import verified_params
from baton.v1.context_pb2 import PinResponse, PrefillResponse
from baton.v1.types_pb2 import DisaggregatedParams, Job


class Pin:
    """Create it before the call that pins, and always close it: the holder may have pinned even if the call failed."""

    def __init__(self, holder: Connection, reader: Connection, job_id: str) -> None:
        self.holder = holder
        self.reader = reader
        self.params: DisaggregatedParams | None = None  # what the reader's job needs in order to fetch
        self._job_id = job_id
        self._needs_release = True

    def verify(self, reply: PrefillResponse | PinResponse, job: Job) -> None:
        """Takes the params from the holder's reply. Raises WorkerFailure if the reader must not use them."""
        holder, reader = self.holder, self.reader
        holder.require_connection()
        reader.require_connection()
        self.params = verified_params(reply, job, holder.id, holder.report.info, reader.report.info)
        self.params.worker_address = holder.address

    def mark_fetched(self) -> None:
        """The reader releases a pin that it has fetched, so the router need not."""
        self._needs_release = False

    def close(self) -> None:
        if self._needs_release:
            self._needs_release = False
            self.holder.release(self._job_id)
