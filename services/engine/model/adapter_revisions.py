"""Keeps apart the KV of adapters that have one name and path, but were read from other bytes."""

from collections.abc import Sequence

from baton.common.file_digests import digest_of
from baton.v1.types_pb2 import Adapter, TokenLog


class AdapterRevisions:
    """A revision is a digest of the files that an adapter, or each part of a mix, was read from.

    Routers hash blocks without the revision. So their hashes refer to the first revision that an engine read, and later
    revisions get other hashes. KV that leaves the engine, in a handle or a file, always carries its revision.
    """

    def __init__(self) -> None:
        self._first: dict[tuple[str, str], str] = {}
        self._latest: dict[tuple[str, str], Sequence[str]] = {}

    def note(self, adapter: Adapter, digests: Sequence[str]) -> None:
        self._latest[_key(adapter)] = digests
        for part, digest in zip(_parts(adapter), digests, strict=True):
            self._first.setdefault(_key(part), digest)

    def forget(self, mix: Adapter) -> None:
        self._latest.pop(_key(mix), None)

    def apply(self, log: TokenLog) -> str:
        """Returns the revision of the log's adapter, and renames the adapter if that is not its first."""
        if not log.HasField("adapter"):
            return ""
        first = [self._first.get(_key(part), "") for part in _parts(log.adapter)]
        latest = list(self._latest.get(_key(log.adapter), first))
        revision = digest_of(latest)
        if latest != first:
            log.adapter.engine_name += f"#{revision}"
            for media in log.params.media:  # an adapter may change the encoder, whose outputs are cached by this
                media.identifier += f"#{revision}"
        return revision


def _parts(adapter: Adapter) -> list[Adapter]:
    return [part.adapter for part in adapter.parts] or [adapter]


def _key(adapter: Adapter) -> tuple[str, str]:
    return adapter.engine_name, adapter.path
