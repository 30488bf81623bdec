"""Finds the request that kills workers at the cost of `--max-crashes` of them, and spares the requests beside it.

- A prompt that was on an engine when the engine died is a *suspect*, until it has gone on well.
- An attempt is *starting* during its prefill, and a suspect's also for its first tokens. Most killers strike then.
- A suspect's next attempt is a *trial*: no other suspect starts on its engines meanwhile, so a second death there
  has one likely cause. Only a stream that had been going well is not held up for that.
- A prompt is *untried* until it has been prefilled once. Untried prompts of one body are blamed together, and are
  prefilled on no more workers than the body may still cost.
- Flex work may be paused for long, so a trial of another request does not wait for it, but sends it back to its queue.
- A request is refused at the last death that it may cost, unless another one is as likely to have caused it.

Each start of an engine has its own name. Ranks that step together die together, so they count as one engine.
"""

import math
import weakref
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence

from baton.common.errors import RequestError
from baton.state.quarantine import Quarantine
from baton.state.store import digest

_REMEMBERED_BODIES = 1000


class Body:
    """The state shared by all calls in which one caller sent the same body. Prompts are named by their positions."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.prefilled: set[int] = set()  # every other prompt is untried
        self.deaths: dict[str, set[int]] = {}  # by engine: the prompts that were there, and are still untried
        self.starting: set[Presence] = set()  # the attempts of its untried prompts and its suspects
        self.prefillers: Counter[str] = Counter()  # of those attempts


class Suspicion:
    """The crashes that one prompt of one call is suspected of."""

    def __init__(self, body: Body, position: int) -> None:
        self.body = body
        self.position = position
        self.own_deaths: set[str] = set()  # since it was last going well
        self.was_going_well = False

    @property
    def is_untried(self) -> bool:
        return self.position not in self.body.prefilled

    @property
    def deaths(self) -> int:
        """A body's untried prompts share their count. Otherwise each of them could kill --max-crashes workers."""
        return max(len(self.own_deaths), len(self.body.deaths) if self.is_untried else 0)

    @property
    def needs_trial(self) -> bool:
        return self.deaths > self.was_going_well

    @property
    def waits_for_copy(self) -> bool:
        """Whether another call is trying this very prompt."""
        return self.is_untried and any(each.suspicion.position == self.position for each in self.body.starting)

    def clear(self) -> None:
        self.own_deaths.clear()
        self.was_going_well = True

    def note_prefilled(self) -> None:
        body = self.body
        body.prefilled.add(self.position)
        body.deaths = {engine: left for engine, there in body.deaths.items() if (left := there - {self.position})}


class _Engine:
    def __init__(self) -> None:
        self.starting: set[Presence] = set()
        self.suspects: set[Presence] = set()  # until they leave the engine
        self.likely_killers: set[Body] | None = None  # once it has died


class Presence:
    """One attempt on its engines, from its placement until it leaves."""

    def __init__(
        self, suspicion: Suspicion, prefiller: str, engines: dict[str, _Engine], trials: set["Presence"]
    ) -> None:
        self.suspicion = suspicion
        self.prefiller = prefiller
        self.engines = engines
        self.is_suspect = suspicion.deaths > 0
        self.give_way: Callable[[], None] | None = None  # makes a flex attempt leave
        self._trials = trials
        for engine in engines.values():
            engine.starting.add(self)
            if self.is_suspect:
                engine.suspects.add(self)
        if self.is_suspect or suspicion.is_untried:
            suspicion.body.starting.add(self)
            suspicion.body.prefillers[prefiller] += 1
        if suspicion.needs_trial:
            trials.add(self)

    def note_prefilled(self) -> None:
        self.suspicion.note_prefilled()
        if not self.is_suspect:
            self.end_start()

    def end_start(self) -> None:
        body = self.suspicion.body
        self._trials.discard(self)
        for engine in self.engines.values():
            engine.starting.discard(self)
        if self in body.starting:
            body.starting.remove(self)
            body.prefillers[self.prefiller] -= 1
            if not body.prefillers[self.prefiller]:
                del body.prefillers[self.prefiller]

    def leave(self) -> None:
        self.give_way = None
        self.end_start()
        for engine in self.engines.values():
            engine.suspects.discard(self)


class Suspects:
    def __init__(self, max_crashes: int, quarantine: Quarantine) -> None:
        self._max_crashes = max_crashes
        self._quarantine = quarantine
        self._bodies: weakref.WeakValueDictionary[str, Body] = weakref.WeakValueDictionary()
        self._remembered: deque[Body] = deque(maxlen=_REMEMBERED_BODIES)  # for a client that gives up and sends again
        self._engines: weakref.WeakValueDictionary[str, _Engine] = weakref.WeakValueDictionary()
        self._trials: set[Presence] = set()

    def body(self, caller: str, body_digest: str) -> Body:
        key = digest(f"{body_digest} {caller}")
        return self._bodies.get(key) or self._bodies.setdefault(key, Body(key))

    def refusal(self, body: Body) -> RequestError | None:
        seconds = self._quarantine.seconds_left(body.key)
        return self._refusal(seconds) if seconds else None

    def to_avoid(self, suspicion: Suspicion) -> Collection[str]:
        """Returns the engines with a trial. If another request killed one, the request on trial would be blamed."""
        return () if suspicion.needs_trial else {engine for trial in self._trials for engine in trial.engines}

    def may_start(self, suspicion: Suspicion, names: Sequence[str]) -> bool:
        """`names` are those of a plan's engines, the prefiller first."""
        body = suspicion.body
        if any(self._in_the_way(suspicion, names)):
            return False
        if names[0] in body.prefillers or not (suspicion.is_untried or suspicion.deaths):
            return True
        return len(body.prefillers) < max(1, self._max_crashes - suspicion.deaths)  # the workers that it may still cost

    def send_flex_back(self, suspicion: Suspicion, names: Sequence[str]) -> None:
        for presence in self._in_the_way(suspicion, names):
            if presence.give_way:
                presence.give_way()

    def add(self, suspicion: Suspicion, names: Sequence[str]) -> Presence:
        engines = {name: self._engines.get(name) or self._engines.setdefault(name, _Engine()) for name in names}
        return Presence(suspicion, names[0], engines, self._trials)

    def count_death(self, presence: Presence, name: str) -> None:
        """Raises RequestError when the request is taken for the cause."""
        suspicion, body = presence.suspicion, presence.suspicion.body
        likely_killers = self._likely_killers(presence.engines[name], name)
        if refusal := self.refusal(body):
            raise refusal
        suspicion.was_going_well &= suspicion.own_deaths <= {name}
        suspicion.own_deaths.add(name)
        if suspicion.is_untried:
            if not body.deaths:
                self._remembered.append(body)
            body.deaths.setdefault(name, set()).add(suspicion.position)
        if suspicion.deaths >= self._max_crashes and not suspicion.was_going_well and likely_killers <= {body}:
            body.deaths.clear()
            raise self._refusal(self._quarantine.add(body.key))

    def _in_the_way(self, suspicion: Suspicion, names: Sequence[str]) -> Iterator[Presence]:
        """The attempts that keep a trial from starting on these engines."""
        if suspicion.needs_trial:
            starting = (each for engine in filter(None, map(self._engines.get, names)) for each in engine.starting)
            others = (each for each in starting if each.suspicion.body is not suspicion.body)
            yield from (each for each in others if each.is_suspect or each in self._trials)

    def _refusal(self, seconds: float) -> RequestError:
        why = f"workers died while they ran it, and --max-crashes is {self._max_crashes}"
        message = f"this request is refused for {math.ceil(seconds)} s: {why}"
        return RequestError(500, message, retry_after=seconds, should_retry=False)

    def _likely_killers(self, engine: _Engine, name: str) -> set[Body]:
        """Returns the bodies on trial there, or else all that were starting or suspect when the engine died."""
        if engine.likely_killers is None:
            self._engines.pop(name, None)  # it is back if only the way to it was cut
            likely = (engine.starting & self._trials) or (engine.starting | engine.suspects)
            engine.likely_killers = {each.suspicion.body for each in likely}
            # The same body may be about to kill another engine, which then has to count as its trial.
            for body in {each.suspicion.body for each in engine.starting if each.prefiller == name}:
                self._trials.update(each for each in body.starting if each.suspicion.is_untried)
        return engine.likely_killers
