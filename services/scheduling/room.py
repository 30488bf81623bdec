"""Decides which models are awake when they do not all fit, and when a busy one has had its turn."""

import enum
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

Amounts = Mapping[str, float]  # by resource, such as the memory of one GPU

# A pause between one client's requests is shorter than this, and does not make a model idle.
QUIET_SECONDS = 1.0
# A busy model's turn, in multiples of the time that it took to load.
_LOADS_IN_A_TURN = 4
# Of a request's longest wait, this share is for the turns of other models. The rest is for their loads and streams.
_SHARE_FOR_TURNS = 0.25


class Status(enum.Enum):
    WAITING = enum.auto()
    LOADING = enum.auto()
    AWAKE = enum.auto()
    LEAVING = enum.auto()


_NEXT = {Status.WAITING: Status.LOADING, Status.LOADING: Status.AWAKE, Status.AWAKE: Status.LEAVING}


@dataclass(eq=False)
class Claim:
    """One worker's claim to room, from before its engine loads until that engine has gone."""

    model: Hashable
    since: float  # when it took its status
    status: Status = Status.WAITING
    load_seconds: float = 0.0
    used_at: float = 0.0

    def note_use(self, at: float, now: float) -> None:
        """The first note also says that the engine has loaded."""
        if self.status is Status.LOADING:
            self.load_seconds = now - self.since
            self.move_on(now)
        self.used_at = at

    def move_on(self, now: float) -> None:
        self.status, self.since = _NEXT[self.status], now


@dataclass(frozen=True)
class Room:
    """A model holds room for all of its workers or for none, since they may need each other."""

    claims: Sequence[Claim]  # in the order of their arrival
    needs: Mapping[Hashable, Amounts]  # by model
    capacity: Amounts  # a resource that is not named here has no limit
    longest_wait: float

    def advance(self, now: float) -> list[Claim]:
        """Moves on, and returns, the claims that may now load and those that must now leave."""
        moved: list[Claim] = []
        promised: set[str] = set()  # the resources that an earlier claim waits for
        for claim in [each for each in self.claims if each.status is Status.WAITING]:
            holders = self._models(Status.LOADING, Status.AWAKE, Status.LEAVING)
            staying = holders - self._models(Status.LEAVING)
            wanted = self.needs[claim.model].keys() & self.capacity.keys()
            is_next = claim.model in staying or not (claim.model in holders or wanted & promised)
            if is_next and not self._lacking(claim.model, holders):
                moving = [claim]
            else:
                moving = self._in_the_way(claim, staying, now) if is_next else []
                promised |= wanted
            for each in moving:
                each.move_on(now)
            moved += moving
        return moved

    def _in_the_way(self, waiting: Claim, staying: set[Hashable], now: float) -> list[Claim]:
        """The claims of the models that must leave for `waiting`, but only once all of them may."""
        wanted = self.needs[waiting.model].keys() & self.capacity.keys()
        if any(wanted & self.needs[model].keys() for model in self._models(Status.LOADING)):
            return []  # vLLM measures a GPU's free memory while it loads, and fails if that grows
        leaving: set[Hashable] = set()
        times = {model: self._may_leave_at(model, waiting) for model in staying - {waiting.model}}
        for model in sorted(times, key=times.__getitem__):
            if self._lacking(waiting.model, staying - leaving) & self.needs[model].keys():
                if now < times[model]:
                    return []
                leaving.add(model)
        return [each for each in self.claims if each.model in leaving and each.status is Status.AWAKE]

    def _may_leave_at(self, model: Hashable, waiting: Claim) -> float:
        """When the model is idle, or else when its turn is over. So the least recently used model comes first."""
        claims = [each for each in self.claims if each.model == model and each.status is not Status.WAITING]
        if any(each.status is Status.LOADING for each in claims):
            return math.inf
        load = max(each.load_seconds for each in claims)
        longest = _SHARE_FOR_TURNS * self.longest_wait / len(self._models(Status.WAITING))
        turn_ends = min(each.since for each in claims) + min(_LOADS_IN_A_TURN * load, longest)
        # Its work may end by itself, and that is worth waiting for as long as loading it again would take.
        patience_ends = waiting.since + max(min(load, longest), QUIET_SECONDS)
        return min(max(each.used_at for each in claims) + QUIET_SECONDS, max(turn_ends, patience_ends))

    def _lacking(self, model: Hashable, holders: Iterable[Hashable]) -> set[str]:
        """The resources of which the other holders leave too little. A model that is alone always has room."""
        others = [self.needs[other] for other in holders if other != model]
        taken = {name: sum(needs.get(name, 0) for needs in others) for name in self.capacity}
        own = self.needs[model]
        return {name for name in own if taken.get(name) and taken[name] + own[name] > self.capacity[name]}

    def _models(self, *statuses: Status) -> set[Hashable]:
        return {each.model for each in self.claims if each.status in statuses}
