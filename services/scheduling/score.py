"""What one way of serving a request would cost, in seconds."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from baton.scheduling.holdings import Holdings, PendingBlocks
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


class Scorer:
    def __init__(self, demand: Demand, holdings: Holdings, holders: Sequence[WorkerView], slack: float) -> None:
        """`holders` hold some of the prompt, or are computing it. The first token is due in `slack` seconds."""
        self._demand = demand
        self._holdings = holdings
        self._slack = slack
        self._known = demand.known_tokens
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
        will_stall = worker.is_context and not worker.can_mix(self._demand.choices)
        return option._replace(misses=option.misses + 1) if will_stall else option

    def prefill(self, worker: WorkerView) -> Option:
        """The option in which the worker prefills, starting from the cheapest prefix that it can get."""
        cost, known = worker.cost, self._known
        step = worker.step_seconds()
        stretch = 1 + step / worker.prefill_budget()
        queued = step + self._queued_seconds(worker) * stretch
        decode = self._decode_seconds(worker)
        stalls = bool(worker.streams) and not worker.can_mix(0)
        best = None
        for prefix in self._prefixes(worker):
            wait, fetch = queued, prefix.copy_seconds
            if source := prefix.source:
                fetch += source.step_seconds() + step  # each end acts between two of its steps
            if prefix.pending and not prefix.pending.has_ended:
                wait = max(wait, step + self._queued_seconds(source or worker) * stretch)
            work = cost.prefill_seconds(known - prefix.tokens, prefix.tokens)
            terms = Terms(wait, fetch, work * stretch, 0.0, decode, WORK_PRICE * (work + prefix.copy_seconds))
            rank = stalls + (terms.first_token > self._slack), sum(terms)
            if best is None or rank < best[:2]:
                best = Option(*rank, terms, worker, worker, prefix)
        assert best
        return best

    def handed_off(self, prefill: Option, decoder: WorkerView) -> Option:
        """The `prefill` option, changed so that `decoder` decodes."""
        copy = (self._known - self._cached(decoder)) * decoder.cost.transfer_token
        move = copy + 2 * decoder.step_seconds()  # it waits for the step under way, and for its own
        terms = prefill.terms._replace(
            move=move, decode=self._decode_seconds(decoder), price=prefill.terms.price + WORK_PRICE * copy
        )
        misses = prefill.misses + (move > decoder.gap_target)
        return Option(misses, sum(terms), terms, prefill.prefiller, decoder, prefill.prefix)

    def _prefixes(self, worker: WorkerView) -> Iterator[Prefix]:
        cost, cached = worker.cost, self._cached(worker)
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
        return self._output_tokens * worker.step_seconds(self._demand.choices)
