"""Decides when each line of a batch is sent, and in which tier.

Lines go in their planned order, as fast as the workers take them. A line waits for the first token of its leader, the
line that computes their shared prefix. Only a few leaders run ahead, or they would evict each other's prefixes.
"""

import asyncio
import heapq
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from baton.common.service_tier import ServiceTier
from baton.common.tasks import wait_at_most
from baton.router.batches.input_file import Line
from baton.state.records import State

_MOST_PREPARING = 4  # tokenizing takes the router's own time, which ordinary requests need too
_MOST_QUEUED = 32
_MOST_LINES = 4096
_MOST_BYTES = 32 << 20
_LOOK_SECONDS = 0.25
_STOP_SECONDS = 5


class Stage(IntEnum):
    """A line only moves forward through these, and may skip any."""

    PREPARING = 0
    QUEUED = 1
    PREFILLING = 2
    PREFILLED = 3


_STAGES: dict[State, Stage] = {
    "queued": Stage.QUEUED,
    "prefilling": Stage.PREFILLING,
    "transferring": Stage.PREFILLED,
    "generating": Stage.PREFILLED,
}


class Room(NamedTuple):
    """What the batch may use now."""

    lines: int | None  # at once; None for as many as the workers take
    workers: int
    cache_tokens: int
    promoted: int  # how many lines should be running in the default tier


@dataclass(eq=False, slots=True)
class Attempt:
    """One request for a line."""

    line: Line
    tier: ServiceTier
    on_state: Callable[[State], None]
    stage: Stage = Stage.PREPARING
    stop: asyncio.Event = field(default_factory=asyncio.Event)  # once set, the request ends as if its client had left


class Feeder:
    def __init__(
        self,
        lines: Sequence[Line],
        answer: Callable[[Attempt], Awaitable[float | None]],
        room: Callable[[], Room],
        is_away: Callable[[str | None], bool] = lambda model: False,
    ) -> None:
        """`answer` returns None once the line has its answer, or else the seconds to wait before any is sent again."""
        self._lines = lines
        self._answer = answer
        self._room = room
        self._is_away = is_away
        # These hold places in `lines`.
        self._ready: list[int] = []
        self._away: defaultdict[str | None, list[int]] = defaultdict(list)  # by the model or adapter that they wait for
        self._followers: defaultdict[int, list[int]] = defaultdict(list)
        self._group_bytes = Counter[int]()  # what a leader and its followers add to the cache
        places = {line.number: place for place, line in enumerate(lines)}
        for place, line in enumerate(lines):
            if (leader := places.get(line.leader or 0)) is None:
                self._ready.append(place)
            else:
                self._followers[leader].append(place)
                self._group_bytes[leader] += line.own_bytes
        self._running: dict[int, Attempt] = {}
        self._leading: set[int] = set()
        self._stages = Counter[tuple[ServiceTier, Stage]]()
        self._running_bytes = 0
        self._paused_until = 0.0
        self._changed = asyncio.Event()

    async def run(self) -> None:
        """Returns when every line has its answer. If it is cancelled, it first ends the requests that are running."""
        tasks: set[asyncio.Task[None]] = set()
        failures: list[BaseException] = []

        def forget(task: asyncio.Task[None]) -> None:
            tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                failures.append(error)

        try:
            while (self._ready or self._away or tasks) and not failures:
                self._changed.clear()
                for model in [model for model in self._away if not self._is_away(model)]:
                    self._ready += self._away.pop(model)
                    heapq.heapify(self._ready)
                while time.monotonic() >= self._paused_until and (tier := self._next_tier(self._room())):
                    tasks.add(task := asyncio.create_task(self._run_attempt(*self._take_next(tier))))
                    task.add_done_callback(forget)
                    task.add_done_callback(lambda _: self._changed.set())
                await wait_at_most(self._changed, _LOOK_SECONDS)
        finally:
            for attempt in self._running.values():
                attempt.stop.set()
            for task in (await asyncio.wait(tasks, timeout=_STOP_SECONDS))[1] if tasks else ():
                task.cancel()
        if failures:
            raise failures[0]

    def _next_tier(self, room: Room) -> ServiceTier | None:
        """Returns the tier in which to send the next line now, if any."""
        while self._ready and ((model := self._lines[self._ready[0]].model) in self._away or self._is_away(model)):
            self._away[model].append(heapq.heappop(self._ready))
        can_send = self._ready and self._has_room(room)
        if self._count(ServiceTier.DEFAULT, Stage.PREFILLED) < room.promoted and self._has_turn(ServiceTier.DEFAULT):
            if can_send:
                return ServiceTier.DEFAULT
            self._take_one_back()
        elif can_send and self._has_turn(ServiceTier.FLEX) and self._may_lead(self._ready[0], room):
            return ServiceTier.FLEX
        return None

    def _has_room(self, room: Room) -> bool:
        most = _MOST_LINES if room.lines is None else min(room.lines, _MOST_LINES)
        return len(self._running) < most and self._running_bytes < _MOST_BYTES

    def _has_turn(self, tier: ServiceTier) -> bool:
        return self._count(tier, Stage.PREPARING) < _MOST_PREPARING and self._count(tier, Stage.QUEUED) < _MOST_QUEUED

    def _count(self, tier: ServiceTier, up_to: Stage) -> int:
        return sum(self._stages[tier, stage] for stage in Stage if stage <= up_to)

    def _may_lead(self, place: int, room: Room) -> bool:
        if place not in self._followers or len(self._leading) < room.workers:
            return True
        ahead = sum(self._lines[each].own_bytes + self._group_bytes[each] for each in (*self._leading, place))
        return ahead <= room.cache_tokens  # a quarter of the cache, at four bytes for a token

    def _take_one_back(self) -> None:
        """Stops the flex request that has lost the least by it, so that its line can be sent again, promoted."""
        flex = [attempt for attempt in self._running.values() if attempt.tier is ServiceTier.FLEX]
        if flex and not any(attempt.stop.is_set() for attempt in flex):
            flex[-1].stop.set()

    def _take_next(self, tier: ServiceTier) -> tuple[int, Attempt]:
        place = heapq.heappop(self._ready)

        def on_state(state: State) -> None:
            if (stage := _STAGES.get(state, attempt.stage)) > attempt.stage and self._running.get(place) is attempt:
                self._stages[tier, attempt.stage] -= 1
                self._stages[tier, stage] += 1
                attempt.stage = stage
                if stage is Stage.PREFILLED:
                    self._release_followers(place)
                self._changed.set()

        attempt = self._running[place] = Attempt(self._lines[place], tier, on_state)
        self._stages[tier, attempt.stage] += 1
        self._running_bytes += attempt.line.size
        if place in self._followers:
            self._leading.add(place)
        return place, attempt

    async def _run_attempt(self, place: int, attempt: Attempt) -> None:
        wait = await self._answer(attempt)
        del self._running[place]
        self._stages[attempt.tier, attempt.stage] -= 1
        self._running_bytes -= attempt.line.size
        self._leading.discard(place)
        if wait is not None:
            heapq.heappush(self._ready, place)
            self._paused_until = max(self._paused_until, time.monotonic() + wait)
        elif followers := self._followers.pop(place, None):  # it failed before its prefill, so the next one leads
            heapq.heappush(self._ready, followers[0])
            if followers[1:]:
                self._followers[followers[0]] += followers[1:]

    def _release_followers(self, place: int) -> None:
        self._leading.discard(place)
        for follower in self._followers.pop(place, ()):
            heapq.heappush(self._ready, follower)
