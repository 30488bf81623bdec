"""Holds flex requests until no other request waits, and a worker lacks flex work."""

from baton.common.settings import RouterSettings
from baton.router.fleet.membership import Fleet
from baton.router.pool.queue import Queue
from baton.router.pool.suspects import Suspects
from baton.scheduling.flex_placement import place_flex
from baton.scheduling.holdings import Holdings
from baton.scheduling.placement import Plan
from baton.scheduling.views import Demand, Policy, Snapshot

_MOST_WAIT_SECONDS = 24 * 3600.0  # as long as a batch may take


class FlexQueue(Queue):
    """It has shares and a bound of its own, so a team's flex work never counts against its other requests."""

    def __init__(self, fleet: Fleet, settings: RouterSettings, suspects: Suspects, ahead: Queue) -> None:
        super().__init__(fleet, settings, suspects)
        self._policy = Policy()
        self._most_wait_seconds = _MOST_WAIT_SECONDS
        self._ahead = ahead
        ahead.on_empty = super().advance

    def advance(self) -> None:
        """The others go first, also when a flex request has ended a trial that held them back."""
        self._ahead.advance()

    def _has_backlog(self) -> bool:
        """Workers take flex work in the order of its placement, so placement alone decides when it may start."""
        return False

    def _place(self, demand: Demand, holdings: Holdings, fleet: Snapshot) -> Plan | None:
        return place_flex(demand, holdings, fleet, self._rng)
