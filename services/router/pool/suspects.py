"""Finds the request that kills workers at the cost of `--max-crashes` of them, and spares those beside it."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Collection

from baton.common.errors import RequestError
from baton.state.quarantine import Quarantine


class Suspicion:
    """What speaks against one call. From their first crash on, calls with the same body share it."""

    def __init__(self, digest: str) -> None:
        self.digest = digest
        self.crashes: dict[str, set[object]] = {}  # by engine incarnation: its prompts that were there
        self.died_in_prefill: set[str] = set()
        self.needs_trial = False
        self.prefilling_on: Counter[str] = Counter()

    def clear(self, prompt: object) -> None:
        """A prompt that has gone on well since did not cause those crashes."""
        self.crashes = {engine: left for engine, prompts in self.crashes.items() if (left := prompts - {prompt})}
        self.needs_trial &= bool(self.crashes)


class Suspects:
    """A request that was new to an engine when it died is tried again with no other such request in that prefill.

    Streams that had been going well are not held up for that. Engines are named by their incarnations.
    """

    def __init__(self, max_crashes: int, quarantine: Quarantine) -> None:
        self._max_crashes = max_crashes
        self._quarantine = quarantine
        self._by_digest: weakref.WeakValueDictionary[str, Suspicion] = weakref.WeakValueDictionary()
        self._trials: dict[str, Suspicion] = {}
        self._placed: weakref.WeakKeyDictionary[Suspicion, set[str]] = weakref.WeakKeyDictionary()

    def shared(self, own: Suspicion) -> Suspicion:
        return self._by_digest.get(own.digest, own)

    def verdict(self, suspicion: Suspicion) -> RequestError | None:
        if suspicion.digest not in self._quarantine:
            return None
        message = f"this request is refused: it crashed workers, and --max-crashes is {self._max_crashes}"
        return RequestError(500, message, retry_after=math.inf)

    def to_avoid(self, suspicion: Suspicion) -> Collection[str]:
        """A newcomer that killed one of these engines would get the request on trial there blamed."""
        return () if suspicion.crashes else self._trials.keys()

    def may_prefill(self, suspicion: Suspicion, engine: str) -> bool:
        """A call's prompts are never new to more workers than it may still cost."""
        if suspicion.needs_trial and self._trials.get(engine, suspicion) is not suspicion:
            return False
        busy = suspicion.prefilling_on
        return engine in busy or len(busy) < max(1, self._max_crashes - len(suspicion.crashes))

    def begin(self, suspicion: Suspicion, prefiller: str, decoder: str) -> Callable[[], None]:
        """Call the result when the prefill has ended, in any way."""
        suspicion.prefilling_on[prefiller] += 1
        if suspicion.needs_trial:
            self._trials[prefiller] = suspicion
        if suspicion.crashes:
            self._placed.setdefault(suspicion, set()).update((prefiller, decoder))

        def end() -> None:
            suspicion.prefilling_on -= Counter([prefiller])
            if prefiller not in suspicion.prefilling_on and self._trials.get(prefiller) is suspicion:
                del self._trials[prefiller]

        return end

    def count_crash(self, own: Suspicion, prompt: object, engine: str, *, had_progressed: bool) -> None:
        """Raises RequestError when the request is the cause."""
        suspicion = self._by_digest.setdefault(own.digest, own)
        suspicion.crashes.setdefault(engine, set()).add(prompt)
        if engine in suspicion.prefilling_on:
            suspicion.died_in_prefill.add(engine)
        if self._is_proven(suspicion, engine):
            self._quarantine.add(suspicion.digest)
        if error := self.verdict(suspicion):
            raise error
        suspicion.needs_trial |= not had_progressed

    def _is_proven(self, suspicion: Suspicion, engine: str) -> bool:
        if engine not in self._placed.get(suspicion, ()):  # its prompts were there before any crash
            return (
                self._max_crashes == 1 or len(suspicion.died_in_prefill & suspicion.crashes.keys()) >= self._max_crashes
            )
        has_rivals = any(other is not suspicion and engine in engines for other, engines in self._placed.items())
        is_in_doubt = has_rivals and self._trials.get(engine) is not suspicion
        return len(suspicion.crashes) >= self._max_crashes + is_in_doubt
