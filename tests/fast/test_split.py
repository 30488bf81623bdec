"""A prefill that idle workers share: its cuts, its placement, its protocol and its faults."""

import itertools
import random
import threading
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.engine.stepping import split_member
from baton.engine.stepping.split_member import SplitMember
from baton.router.fleet.load import WorkerLoad
from baton.scheduling.cost import CostModel
from baton.scheduling.deadlines import default_first_token_target, default_gap_target
from baton.scheduling.holdings import Directory
from baton.scheduling.placement import place
from baton.scheduling.split import plan_rounds
from baton.scheduling.views import Demand, Policy, Snapshot
from baton.simulate.cluster import Cluster
from baton.simulate.profile import Profile, WorkerProfile
from baton.simulate.request import Request
from baton.v1.types_pb2 import Load, Split
from baton.v1.worker_pb2 import WatchResponse
from tests.support.world import simulate

COST = CostModel(step=0.047, prefill_token=2.9e-3, prefill_attention=2.5e-6, decode_stream=5e-3, transfer_token=3e-5)
WORKER = WorkerProfile(COST, default_gap_target(COST), 128, 50_000, 64, split_tokens=2048)
PROFILE = Profile("", WORKER, WORKER)


@settings(derandomize=True, max_examples=200)
@given(
    st.lists(st.floats(0.01, 2), min_size=2, max_size=8),
    st.integers(0, 9),
    st.integers(1, 9000),
    st.sampled_from([16, 128]),
)
def test_ranges_are_whole_blocks_in_order_within_a_steps_budget(speeds, cached_blocks, new_tokens, block):
    start, members = cached_blocks * block, len(speeds)
    cuts, seconds = plan_rounds([COST.scaled(each) for each in speeds], start, start + new_tokens, block, 1024)
    assert (cuts[0], len(cuts)) == (start, len(seconds) * members + 1)
    assert all(earlier < later and earlier % block == 0 for earlier, later in itertools.pairwise(cuts))
    assert cuts[-1] < start + new_tokens
    assert all(later - earlier <= 1024 for earlier, later in itertools.pairwise(cuts[::members]))


def test_later_ranges_are_shorter_and_a_slower_worker_gets_less():
    first, second = (b - a for a, b in itertools.pairwise(plan_rounds([COST] * 2, 0, 9000, 16, 2048).cuts[:3]))
    assert second < first
    first, second = (
        b - a for a, b in itertools.pairwise(plan_rounds([COST.scaled(2), COST], 0, 9000, 16, 2048).cuts[:3])
    )
    assert second > 1.5 * first


def plan_for(tokens, workers=2, policy=Policy(), held=(), change=lambda views: None, **demand):  # noqa: B008
    views, directory = PROFILE.fleet(0, workers), Directory()
    change(views)
    for slot, blocks in enumerate(held):
        directory.cached.store(slot, range(blocks))
    holdings = directory.look_up(range(tokens // 128))
    return place(Demand(tokens, 32, **demand), holdings, Snapshot(views), policy, random.Random(0))


def test_the_score_splits_a_long_prompt_over_as_many_idle_workers_as_pay():
    assert [len(plan_for(tokens, workers=8).helpers) for tokens in (100, 300)] == [0, 0]
    assert 1 <= len(plan_for(1200, workers=8).helpers) < len(plan_for(3000, workers=8).helpers)
    split, whole = plan_for(2100).best
    assert 0.5 < split.terms.first_token / whole.terms.first_token < 0.6


def test_a_worker_is_idle_once_its_last_job_is_released_though_its_report_lags():
    load, helping = WorkerLoad(0), Load(kv_tokens=1280)
    load.add(helping, 1)
    load.update(WatchResponse(stats={"kv_used_tokens": 1280}))
    assert not load.view.is_idle
    load.add(helping, -1)
    assert load.view.is_idle
    assert load.view.kv_tokens == 1280


def test_a_cached_prefix_is_not_split():
    assert plan_for(2100, held=(4, 4)).rounds.cuts[0] == 512
    assert not plan_for(2100, held=(4, 0)).helpers


@pytest.mark.parametrize(
    "options",
    [
        {"policy": Policy(splits_prefill=False)},
        {"may_split": False},
        *(
            {"change": lambda views, name=name, value=value: setattr(views[0], name, value)}
            for name, value in (("streams", 1), ("kv_tokens", 9), ("split_tokens", 0), ("kv_format", b"other"))
        ),
    ],
)
def test_nothing_is_split_with_a_worker_that_is_busy_or_unfit(options):
    assert not plan_for(2100, **options).helpers


def test_the_simulator_shares_a_lone_prefill_and_lets_a_short_prompt_in():
    def first_tokens(profile, *requests):
        jobs = Cluster(profile, 0, 2, Policy(), block_size=128).replay(requests)
        return [job.first_token_seconds for job in jobs]

    long, unable = Request(0, 2100, 2), replace(WORKER, split_tokens=0)
    (alone,), (shared,) = first_tokens(Profile("", unable, unable), long), first_tokens(PROFILE, long)
    assert 0.5 < shared / alone < 0.6
    cut_short, short = first_tokens(PROFILE, long, Request(3, 100, 2))
    assert shared < cut_short < alone
    assert short < default_first_token_target(COST, 100)


LAYERS, BLOCKS = [f"layer {index}" for index in range(3)], 6


class Engine(threading.Thread):
    """A member over a made-up model, where a block's KV depends on all before it in the layer below."""

    def __init__(self, rank, engines, fault=None):
        super().__init__()
        self.rank, self.engines, self.fault = rank, engines, fault
        self.kv, self.notices, self.calls, self.whole_blocks = {}, {}, 0, 0

    def connect(self, endpoint):
        return endpoint.decode()

    def heard(self, split):
        return dict(self.notices)

    def tell(self, engine, notice):
        self.calls += 1
        if self.fault and self.calls >= self.fault[0] and notice.kind != "left":
            raise SystemExit
        self.engines[int(engine)].notices[notice.rank, notice.round, notice.kind] = notice

    def read(self, engine, layers, theirs, ours):
        for layer, (source, target) in itertools.product(layers, zip(theirs, ours, strict=True)):
            self.kv[layer, target] = self.engines[int(engine)].kv.get((layer, source))
        return object()

    def outcome(self, handle):
        return True

    def run(self):
        endpoints = [str(rank).encode() for rank in range(len(self.engines))]
        member = SplitMember(Split(id="a", kv_endpoints=endpoints, rank=self.rank, cuts=range(BLOCKS + 1)), self, 1)
        try:
            while not member.has_left:
                if member.may_begin(is_ready=True):
                    self._round(member)
        except SystemExit:
            if self.fault[1]:
                member.leave()
            self.kv, self.whole_blocks = {}, 0  # its blocks go to other requests

    def _round(self, member):
        (block,), end, below = member.own_tokens, member.round_tokens.stop, ()
        member.begin(range(BLOCKS))
        for layer in LAYERS:
            self.kv[layer, block] = hash((block, below))
            member.before_attention(layer)
            below = tuple(self.kv.get((layer, each)) for each in range(block + 1))
        if member.end():
            self.whole_blocks = end


def run_engines(members, faulty=None, fault=None):
    engines = []
    engines += [Engine(rank, engines, fault if rank == faulty else None) for rank in range(members)]
    for engine in engines:
        engine.start()
    for engine in engines:
        engine.join(20)
        assert not engine.is_alive()
    right, below = {}, [()] * BLOCKS
    for layer in LAYERS:
        right |= {(layer, block): hash((block, below[block])) for block in range(BLOCKS)}
        below = [tuple(right[layer, each] for each in range(block + 1)) for block in range(BLOCKS)]
    for engine in engines:
        kept = [key for key in right if key[1] < engine.whole_blocks]
        assert [engine.kv[key] for key in kept] == [right[key] for key in kept]
    return engines


@pytest.mark.parametrize("members", [2, 3])
def test_a_round_counts_only_if_its_kv_is_right_whenever_a_member_dies_or_leaves(members, monkeypatch):
    monkeypatch.setattr(split_member, "PATIENCE_SECONDS", 10)
    undisturbed = run_engines(members)
    assert {engine.whole_blocks for engine in undisturbed} == {BLOCKS}
    for faulty, call in itertools.product(range(members), range(1, undisturbed[0].calls + 1)):
        run_engines(members, faulty, (call, True))
    monkeypatch.setattr(split_member, "PATIENCE_SECONDS", 0.03)
    for faulty, call in itertools.product(range(members), range(1, undisturbed[0].calls + 1, members)):
        run_engines(members, faulty, (call, False))


@pytest.mark.parametrize("fault", ["none", "helper dies", "helper drains", "decoder dies", "client leaves"])
def test_the_router_frees_every_member_and_the_request_goes_on(fault):
    async def scenario(world):
        script = {"split_tokens": 2048, "prefill_token": 1e-3, "prefill_tokens_per_step": 20, "transfers_wait": True}
        nodes = await world.start("generation-0", "generation-1", **script)
        call = world.call(world.rng.choices(range(1000, 9000), k=4000))
        await world.until(lambda: all(node.engine.jobs for node in nodes))
        helper, decoder = sorted(nodes, key=lambda node: next(iter(node.engine.jobs.values())).submit.job.split.rank)
        if fault == "client leaves":
            call.request.end(None)
        else:
            {"helper dies": helper.kill, "helper drains": helper.host.drain, "decoder dies": decoder.kill}.get(
                fault, str
            )()
            expected = [helper.name] if fault == "decoder dies" else [helper.name, decoder.name]
            assert (await call.succeeds()).record.prefill_workers == expected
        await world.assert_nothing_is_held()

    simulate(scenario, disaggregate="auto")


@pytest.mark.parametrize(("mode", "is_ahead"), [("auto", True), ("off", False)])
def test_a_generation_worker_reads_a_prefill_while_it_is_computed(mode, is_ahead):
    async def scenario(world):
        script = {"step_seconds": 0.5, "prefill_token": 0.01, "prefill_tokens_per_step": 50, "split_tokens": 2048}
        _, generation = await world.start("context-0", "generation-0", **script)
        call = world.call(list(range(1000, 1400)), max_tokens=2)
        await world.until(lambda: call.tokens[0])
        assert (call.record.transferred_tokens > 200) == is_ahead == (generation.engine.submitted > 1)
        await call.succeeds()
        await world.assert_nothing_is_held(2)

    simulate(scenario, split_prefill=mode)
