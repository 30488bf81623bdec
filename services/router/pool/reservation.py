"""A plan, and what it holds on its workers."""

import contextlib
import functools
from collections.abc import Callable, Sequence

from baton.router.fleet.connection import Connection
from baton.router.fleet.membership import Fleet
from baton.router.pool.suspects import Start
from baton.scheduling.placement import Plan
from baton.scheduling.views import Demand
from baton.v1.types_pb2 import Load


class Reservation:
    """`for_prefill` is closed when the prefill ends. `release` frees all."""

    def __init__(
        self,
        plan: Plan,
        demand: Demand,
        hashes: Sequence[int],
        fleet: Fleet,
        start: Start,
        on_release: Callable[[], None],
    ) -> None:
        self.plan = plan
        self.demand = demand
        self.hashes = hashes
        self.start = start
        self.generation = fleet.usable[plan.generation.slot]
        self.context = fleet.usable[plan.context.slot] if plan.context else None
        self.prefiller = self.context or self.generation
        self.workers = [self.context, self.generation] if self.context else [self.generation]
        self.engines = {worker.id: worker.incarnation for worker in self.workers}
        source = plan.prefix.source
        self.source = (fleet.usable.get(source.slot) or fleet.leaving.get(source.slot)) if source else None
        views = (view for option in plan.best for view in (option.prefiller, option.decoder))
        self.names = {view.slot: fleet.usable[view.slot].id for view in views}

        block_size = fleet.snapshot.usual_cache.block_size
        self.evicted_tokens = fleet.directory.evicted_tokens(
            hashes, block_size, demand.known_tokens, plan.prefix.tokens
        )

        cache = plan.generation.cache
        self.decode_load = Load(
            streams=demand.choices, kv_tokens=demand.room(cache), growth_tokens=demand.growth(cache)
        )
        room = demand.room(plan.context.cache, decodes=False) if plan.context else 0
        self.prefill_load = Load(prefill_tokens=plan.prefill_tokens, kv_tokens=room)
        self._on_release = on_release
        self._for_decode, self.for_prefill = contextlib.ExitStack(), contextlib.ExitStack()
        self._for_decode.callback(_hold(self.generation, self.decode_load))
        self.for_prefill.callback(_hold(self.prefiller, self.prefill_load))
        if pending := fleet.directory.add_pending(self.prefiller.load.view, hashes, plan.prefix.tokens):
            self.for_prefill.callback(fleet.directory.end_pending, pending)

    def prefill_done(self) -> None:
        self.start.suspicion.note_prefilled()
        if not self.start.is_suspect:
            self.start.end()
        self.for_prefill.close()
        self._on_release()

    def start_done(self) -> None:
        self.start.end()
        self._on_release()

    def release(self) -> None:
        self.start.leave()
        self._for_decode.close()
        self.for_prefill.close()
        self._on_release()


def _hold(worker: Connection, load: Load) -> Callable[[], None]:
    worker.load.add(load, 1)
    return functools.partial(worker.load.add, load, -1)
