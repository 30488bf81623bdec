"""One engine's side of a shared prefill. In a round each member computes its range, and reads all of the others'.

A round counts only when each member has said, after it was read, that it is still in that step. Its blocks cannot have
changed meanwhile, so no lease is needed. Any member may leave at any time, and the rounds before stay whole everywhere.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from baton.engine.stepping.layer_link import Heard, Notice
from baton.v1.types_pb2 import Split

# For the others to be ready, and then for all of a round's waits together.
PATIENCE_SECONDS = 1.0
_POLL_SECONDS = 0.0002
_READY, _LAYERS, _READ, _KEPT, _LEFT = "ready", "layers", "read", "kept", "left"


class Link(Protocol):
    def connect(self, endpoint: bytes) -> str | None: ...

    def heard(self, split: str) -> Heard: ...

    def tell(self, engine: str, notice: Notice) -> None: ...

    def read(self, engine: str, layers: Sequence[str], theirs: Sequence[int], ours: Sequence[int]) -> Any: ...

    def outcome(self, handle: Any) -> bool | None: ...


class _Broken(Exception):
    pass


class SplitMember:
    def __init__(self, split: Split, link: Link, block_size: int) -> None:
        self.has_left = False
        self.unfinished_read: Any = None  # which may yet write to the last round's blocks
        self._split = split
        self._link = link
        self._block_size = block_size
        self._size = len(split.kv_endpoints)
        self._others = [rank for rank in range(self._size) if rank != split.rank]
        self._engines: dict[int, str] = {}
        self._round = 0
        self._has_said_ready = False
        self._deadline = time.monotonic() + PATIENCE_SECONDS
        self._patience = PATIENCE_SECONDS
        self._blocks: Sequence[int] = ()
        self._layers: list[str] = []
        self._layers_read: dict[int, int] = {}

    @property
    def round_tokens(self) -> range:
        return range(self.tokens_of(0).start, self.tokens_of(self._size - 1).stop)

    @property
    def own_tokens(self) -> range:
        return self.tokens_of(self._split.rank)

    @property
    def waited_seconds(self) -> float:
        """In this round."""
        return PATIENCE_SECONDS - self._patience

    def tokens_of(self, rank: int) -> range:
        first = self._round * self._size + rank
        return range(*self._split.cuts[first : first + 2])

    def may_begin(self, *, is_ready: bool) -> bool:
        """Never waits. Call it between steps."""
        for rank in self._others:
            if rank not in self._engines and (engine := self._link.connect(self._split.kv_endpoints[rank])):
                self._engines[rank] = engine
        if is_ready and not self._has_said_ready and len(self._engines) == len(self._others):
            self._has_said_ready = True
            self._tell_all(_READY)
        heard = self._link.heard(self._split.id)
        if self._has_anyone_left(heard) or time.monotonic() > self._deadline:
            self.leave()
        are_ready = all((rank, self._round, _READY) in heard for rank in self._others)
        return is_ready and are_ready and self._has_said_ready and not self.has_left

    def begin(self, blocks: Sequence[int]) -> None:
        """`blocks` are all of the request's."""
        self._blocks, self._layers, self._layers_read = blocks, [], dict.fromkeys(self._others, 0)
        self._patience = PATIENCE_SECONDS

    def before_attention(self, layer: str) -> None:
        """After a failure the step runs on over KV that is wrong, and `end` says so."""
        if self.has_left:
            return
        self._layers.append(layer)
        self._tell_all(_LAYERS, len(self._layers), self._blocks_of(self._split.rank))
        try:
            for rank in range(self._split.rank):
                self._read_from(rank)
        except _Broken:
            self.leave()

    def end(self) -> bool:
        """Call it before the step's blocks can change. Returns whether the round's KV is whole and right."""
        answered: set[int] = set()

        def is_settled(heard: Heard) -> bool:
            for rank in self._others:
                if rank not in answered and (rank, self._round, _READ) in heard:
                    answered.add(rank)
                    self._tell(rank, _KEPT)
            return all(rank in answered and (rank, self._round, _KEPT) in heard for rank in self._others)

        try:
            if self.has_left or not self._layers:
                raise _Broken
            for rank in self._others:
                self._read_from(rank)
            self._tell_all(_READ)
            self._wait(is_settled)
        except _Broken:
            self.leave()
            return False
        self._round, self._has_said_ready = self._round + 1, False
        self._deadline = time.monotonic() + PATIENCE_SECONDS
        self.has_left = self._round * self._size + 1 == len(self._split.cuts)  # so has every other, with no notice
        return True

    def leave(self) -> None:
        if not self.has_left:
            self.has_left = True
            for rank in self._others:
                if engine := self._engines.get(rank) or self._link.connect(self._split.kv_endpoints[rank]):
                    self._link.tell(engine, Notice(self._split.id, self._split.rank, 0, _LEFT))

    def _read_from(self, rank: int) -> None:
        """Every layer that this engine has reached."""
        unread, key = self._layers[self._layers_read[rank] :], (rank, self._round, _LAYERS)
        if not unread:
            return
        heard = self._wait(lambda heard: key in heard and heard[key].layers >= len(self._layers))
        try:
            read = self._link.read(self._engines[rank], unread, heard[key].blocks, self._blocks_of(rank))
        except Exception:
            raise _Broken from None
        self.unfinished_read = read

        def has_arrived(heard: Heard) -> bool:
            if (outcome := self._link.outcome(read)) is None:
                return False
            self.unfinished_read = None
            if not outcome:
                raise _Broken
            return True

        self._wait(has_arrived)
        self._layers_read[rank] = len(self._layers)

    def _wait(self, condition: Callable[[Heard], bool]) -> Heard:
        deadline = time.monotonic() + self._patience
        while not condition(heard := self._link.heard(self._split.id)):
            if self._has_anyone_left(heard) or time.monotonic() > deadline:
                raise _Broken
            time.sleep(_POLL_SECONDS)
        self._patience = deadline - time.monotonic()
        return heard

    def _has_anyone_left(self, heard: Heard) -> bool:
        return any((rank, 0, _LEFT) in heard for rank in self._others)

    def _blocks_of(self, rank: int) -> Sequence[int]:
        tokens = self.tokens_of(rank)
        return self._blocks[tokens[0] // self._block_size : tokens[-1] // self._block_size + 1]

    def _tell_all(self, kind: str, layers: int = 0, blocks: Sequence[int] = ()) -> None:
        for rank in self._others:
            self._tell(rank, kind, layers, blocks)

    def _tell(self, rank: int, kind: str, layers: int = 0, blocks: Sequence[int] = ()) -> None:
        self._link.tell(
            self._engines[rank], Notice(self._split.id, self._split.rank, self._round, kind, layers, blocks)
        )
