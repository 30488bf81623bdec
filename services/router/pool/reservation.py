"""A plan, and the room that it takes on its workers."""

from collections.abc import Callable, Sequence

from baton.router.fleet.membership import Fleet
from baton.router.pool.suspects import Presence
from baton.scheduling.flex_placement import flex_room
from baton.scheduling.placement import Plan
from baton.scheduling.views import Demand
from baton.v1.types_pb2 import Load


class Reservation:
    """The queue makes it for an `Attempt`, which calls `release_prefill` and then `release_decode`, each once."""

    def __init__(
        self,
        plan: Plan,
        demand: Demand,
        hashes: Sequence[int],
        fleet: Fleet,
        presence: Presence,
        on_prefill_end: Callable[[], None] | None,
    ) -> None:
        self.plan = plan
        self.demand = demand
        self.hashes = hashes
        self.presence = presence
        self.generation = fleet.usable[plan.generation.slot]
        self.context = fleet.usable[plan.context.slot] if plan.context else None
        self.prefiller = self.context or self.generation
        self.workers = [self.context, self.generation] if self.context else [self.generation]
        self.engines = {worker.id: worker.engine_name for worker in self.workers}
        source = plan.prefix.source
        self.prefix_holder = (fleet.usable.get(source.slot) or fleet.leaving.get(source.slot)) if source else None
        views = (view for option in plan.best for view in (option.prefiller, option.decoder))
        self.names = {view.slot: fleet.usable[view.slot].id for view in views}

        self._directory = directory = fleet.flex_directory if demand.is_flex else fleet.directory
        block_size = fleet.snapshot.usual_cache.block_size
        self.evicted_tokens = directory.evicted_tokens(hashes, block_size, demand.known_tokens, plan.prefix.tokens)
        self._pending = directory.add_pending(self.prefiller.load.view, hashes, plan.prefix.tokens)
        self._on_prefill_end = on_prefill_end

        self._decode_tokens = flex_room(plan, demand) if demand.is_flex else demand.room(plan.generation.cache)
        self._context_tokens = demand.room(plan.context.cache, decodes=False) if plan.context else 0
        self._count_decode(1)
        self._count_prefill(1)

    def context_load(self) -> Load:
        """Returns the load that the context worker reports to other routers for this job."""
        return Load(kv_tokens=self._context_tokens, prefill_tokens=self.plan.prefill_tokens)

    def generation_load(self) -> Load:
        return Load(
            streams=self.demand.choices,
            kv_tokens=self._decode_tokens,
            prefill_tokens=0 if self.context else self.plan.prefill_tokens,
            growth_tokens=self.demand.growth(self.plan.generation.cache),
        )

    def release_prefill(self) -> None:
        if self._on_prefill_end:
            self._on_prefill_end()
        if self._pending:
            self._directory.end_pending(self._pending)
        self._count_prefill(-1)

    def release_decode(self) -> None:
        self._count_decode(-1)

    def _count_prefill(self, sign: int) -> None:
        room, tokens = sign * self._context_tokens, sign * self.plan.prefill_tokens
        self.prefiller.load.add(kv_tokens=room, prefill_tokens=tokens, is_flex=self.demand.is_flex)

    def _count_decode(self, sign: int) -> None:
        streams, room = sign * self.demand.choices, sign * self._decode_tokens
        self.generation.load.add(streams=streams, kv_tokens=room, is_flex=self.demand.is_flex)
