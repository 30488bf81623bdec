"""What one way of serving a request would cost, in seconds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from baton.scheduling.cost import CostModel
from baton.scheduling.holdings import Holdings, PendingBlocks
from baton.scheduling.like_costs import LikeCosts
from baton.scheduling.lock_step import GroupLoad, RankLoad
from baton.scheduling.views import RESERVED_OUTPUT_TOKENS, Demand, WorkerView

# A second of a worker's time delays the requests after this one too, so it weighs this much more than waiting.
WORK_PRICE = 9.0


class Terms(NamedTuple):
    """The parts of a score, in seconds. The score is their sum."""

    wait: float  # for the prompts ahead of it
    fetch: float  # of a prefix, from another worker or a tier
    prefill: float
    move: float  # the hand-off
    decode: float
    price: float

    @property
    def first_token(self) -> float:
        return self.wait + self.fetch + self.prefill


class Prefix(NamedTuple):
    """KV that a prefill need not compute, and how it gets it."""

    tokens: int
    copy_seconds: float = 0.0
    source: WorkerView | None = None  # None for the worker's own cache or tiers
    pending: PendingBlocks | None = None  # to wait for first
    own_tokens: int = 0  # with a source: how many of the tokens the worker has already


class Option(NamedTuple):
    """Options compare by the latency targets that they would miss, then by score."""

    misses: int
    score: float
    terms: Terms
    prefiller: WorkerView
    decoder: WorkerView
    prefix: Prefix


def _quickest_transfer(workers: Sequence[WorkerView]) -> float:
    """The least `transfer_token` that any of them has measured. A worker reports 0 until its first fetch."""
    return min(filter(None, (worker.cost.transfer_token for worker in workers)), default=0.0)


class _Group(NamedTuple):
    load: GroupLoad
    cost: CostModel  # the busiest rank's. The ranks' fits differ only by chance, which must not unbalance them
    lightest_seconds: float  # the step of the rank with the least to decode, if it ran alone

    @classmethod
    def of(cls, ranks: Sequence[WorkerView]) -> "_Group":
        # A rank that seems slow at fetching would get no fetch from which to learn better.
        cost = replace(max(ranks, key=lambda rank: rank.kv_tokens).cost, transfer_token=_quickest_transfer(ranks))
        load = GroupLoad.of([RankLoad(rank.streams, rank.kv_tokens, rank.prefill_tokens) for rank in ranks], cost)
        return cls(load, cost, min(cost.decode_seconds(rank.streams, rank.kv_tokens) for rank in ranks))


class Scorer:
    def __init__(
        self,
        demand: Demand,
        holdings: Holdings,
        holders: Sequence[WorkerView],
        decoders: Sequence[WorkerView],
        slack: float,
        groups: Mapping[str, Sequence[WorkerView]],
    ) -> None:
        """`holders` hold some of the prompt, or are computing it. The first token is due in `slack` seconds."""
        self._demand = demand
        self._holdings = holdings
        self._slack = slack
        self._ranks = groups
        self._groups: dict[str, _Group] = {}
        self._known = demand.known_tokens
        self._like_costs = LikeCosts(self._known)
        self._unmeasured_transfer_token = _quickest_transfer(decoders)
        self._paced_views: dict[int, WorkerView] = {}  # by slot
        self._output_tokens = min(demand.max_tokens - demand.earlier_tokens, RESERVED_OUTPUT_TOKENS)
        pending = holdings.pending
        offers = [Prefix(self._cached(holder), source=holder) for holder in holders]
        self._offers = sorted(offers, key=lambda offer: -offer.tokens)
        if demand.leaves:
            self._offers.insert(0, Prefix(self._known - 1, source=demand.leaves))
        self._pending = [
            Prefix(self._tokens(holdings.pending_blocks, holder), source=holder, pending=pending)
            for holder in holders
            if pending and holder.slot == pending.slot
        ]

    def whole(self, worker: WorkerView) -> Option:
        """The worker prefills and decodes. Where prefill and streams cannot mix, a context worker is for prefill."""
        option = self.prefill(worker)
        will_stall = worker.is_context and not self._paced(worker).can_mix(self._demand.choices)
        return option._replace(misses=option.misses + 1) if will_stall else option

    def instead_of_hand_off(self, worker: WorkerView, *, are_under_way: bool) -> Option:
        """`whole`, in a fleet whose context workers take prefill away from groups."""
        option, paced = self.whole(worker), self._paced(worker)
        if worker.is_context:  # its steps will be full of other requests' prefill
            terms = option.terms._replace(decode=max(option.terms.decode, self._output_tokens * worker.gaps.pace))
            return option._replace(score=sum(terms), terms=terms)
        # A stream that is handed over waits for the step under way, which this prefill would fill, and for its own.
        delays_one = are_under_way and 2 * paced.step_seconds() + paced.prefill_budget() > worker.gap_target
        return option._replace(misses=option.misses + delays_one)

    def prefill(self, worker: WorkerView) -> Option:
        """The option in which the worker prefills, starting from the cheapest prefix that it can get."""
        paced, known = self._paced(worker), self._known
        step = paced.step_seconds()
        stretch = 1 + step / paced.prefill_budget()
        queued = step + self._queued_seconds(paced) * stretch
        decode = self._decode_seconds(worker)
        stalls = bool(paced.streams) and not paced.can_mix(0)
        cost = self._cost(worker)
        best = None
        for prefix in self._prefixes(worker):
            wait, fetch = queued, prefix.copy_seconds
            if source := prefix.source:
                fetch += self._paced(source).step_seconds() + step  # each end acts between two of its steps
            if prefix.pending and not prefix.pending.has_ended:
                wait = max(wait, step + self._queued_seconds(self._paced(source or worker)) * stretch)
            tokens = known - prefix.tokens
            work = cost.prefill_seconds(tokens, prefix.tokens)
            price = WORK_PRICE * (work + prefix.copy_seconds) + self._stall_seconds(worker, tokens, work)
            terms = Terms(wait, fetch, paced.cost.prefill_seconds(tokens, prefix.tokens) * stretch, 0.0, decode, price)
            rank = stalls + (terms.first_token > self._slack), sum(terms)
            if best is None or rank < best[:2]:
                best = Option(*rank, terms, worker, worker, prefix)
        assert best
        return best

    def handed_off(self, prefill: Option, decoder: WorkerView) -> Option:
        """The `prefill` option, changed so that `decoder` decodes."""
        # At a rate of 0, a decoder that has never fetched would win over one that has most of the prompt.
        transfer_token = self._cost(decoder).transfer_token or self._unmeasured_transfer_token
        copy = (self._known - self._cached(decoder)) * transfer_token
        move = copy + 2 * self._paced(decoder).step_seconds()  # it waits for the step under way, and for its own
        terms = prefill.terms._replace(
            move=move, decode=self._decode_seconds(decoder), price=prefill.terms.price + WORK_PRICE * copy
        )
        misses = prefill.misses + (move > decoder.gap_target)
        return Option(misses, sum(terms), terms, prefill.prefiller, decoder, prefill.prefix)

    def _paced(self, worker: WorkerView) -> WorkerView:
        """The worker, with the cost and the streams that set the time of its steps."""
        if worker.slot not in self._paced_views:
            self._paced_views[worker.slot] = self._pace(worker)
        return self._paced_views[worker.slot]

    def _pace(self, worker: WorkerView) -> WorkerView:
        if not (group := self._group(worker)):
            cost = self._cost(worker)
            return worker if cost is worker.cost else replace(worker, cost=cost)
        cost, slowest = group.load.cost(group.cost, is_prefilling=worker.prefill_tokens > 0), group.load.slowest
        return replace(worker, cost=cost, streams=slowest.streams, kv_tokens=slowest.context_tokens)

    def _cost(self, worker: WorkerView) -> CostModel:
        return group.cost if (group := self._group(worker)) else self._like_costs.of(worker)

    def _group(self, worker: WorkerView) -> _Group | None:
        if (name := worker.lock_step_id) and name not in self._groups:
            self._groups[name] = _Group.of(self._ranks.get(name, [worker]))
        return self._groups.get(name)

    def _stall_seconds(self, worker: WorkerView, tokens: int, work: float) -> float:
        """The delay that a prefill adds to the streams of the other ranks, summed over them."""
        if not (group := self._group(worker)):
            return 0.0
        # As long as another rank is prefilling, the steps are long anyway.
        shared = min(tokens, group.load.most_prefill_tokens - worker.prefill_tokens)
        seconds = work * (1 - shared / tokens) + shared * group.cost.peer_token
        return seconds * (group.load.streams - group.load.slowest.streams)

    def _prefixes(self, worker: WorkerView) -> Iterator[Prefix]:
        cost, cached = self._cost(worker), self._cached(worker)
        yield Prefix(cached)
        if (stored := self._tokens(self._holdings.stored.blocks(worker.slot), worker)) > cached:
            yield Prefix(stored, (stored - cached) * cost.restore_token)
        for offers in (self._offers, self._pending) if self._demand.may_fetch else ():
            for tokens, _, source, pending, _ in offers:
                if tokens <= cached:
                    break
                if source is worker:
                    yield Prefix(tokens, pending=pending)
                    break
                if source and worker.can_fetch_from(source):
                    yield Prefix(tokens, (tokens - cached) * cost.transfer_token, source, pending, cached)
                    break

    def _cached(self, worker: WorkerView) -> int:
        return self._tokens(self._holdings.cached.blocks(worker.slot), worker)

    def _tokens(self, blocks: int, worker: WorkerView) -> int:
        """The last token is always computed, and its block with it."""
        size = worker.cache.block_size
        return min(blocks, (self._known - 1) // size) * size

    def _queued_seconds(self, worker: WorkerView) -> float:
        """The lengths of the queued prompts are unknown, so each of their tokens is priced like this prompt's."""
        return worker.prefill_tokens * worker.cost.prefill_seconds(self._known) / self._known

    def _decode_seconds(self, worker: WorkerView) -> float:
        step = self._paced(worker).step_seconds(self._demand.choices)
        if group := self._group(worker):  # the more a rank has, the likelier it is to become the slowest
            step += group.cost.decode_seconds(worker.streams, worker.kv_tokens) - group.lightest_seconds
        return self._output_tokens * step
