"""Times KV reads where they are made. A read is only seen to have ended when a step polls it."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorWorkerMetadata

from baton.vllm_forms.patching import override


@dataclass
class ReadTimes(KVConnectorWorkerMetadata):
    """The least and the most seconds that each ended read can have taken, by request id."""

    bounds: dict[str, tuple[float, float]] = field(default_factory=dict)

    @override(KVConnectorWorkerMetadata)
    def aggregate(self, other: "ReadTimes") -> "ReadTimes":
        """A read ends with its slowest rank."""
        for name, (least, most) in other.bounds.items():
            ours = self.bounds.get(name, (0.0, 0.0))
            self.bounds[name] = max(least, ours[0]), max(most, ours[1])
        return self


class ReadClock:
    def __init__(self) -> None:
        self._began: dict[str, float] = {}
        self._last_seen_running: dict[str, float] = {}
        self._times = ReadTimes()

    def posted(self, request_ids: Iterable[str], began: float) -> None:
        """Call it once the reads are posted. Within one machine, posting may already do the whole read."""
        for name in request_ids:
            self._began[name], self._last_seen_running[name] = began, time.monotonic()

    def polled(self, ended: set[str], failed: set[str]) -> None:
        now = time.monotonic()
        for name in ended & self._began.keys():
            began, running = self._began.pop(name), self._last_seen_running.pop(name)
            if name not in failed:
                self._times.bounds[name] = running - began, now - began
        self._last_seen_running = dict.fromkeys(self._last_seen_running, now)

    def take(self) -> ReadTimes | None:
        times, self._times = self._times, ReadTimes()
        return times if times.bounds else None
