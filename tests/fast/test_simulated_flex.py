"""Flex work beside other requests, in the simulator."""

import random

import pytest

from baton.scheduling.cost import CostModel
from baton.scheduling.deadlines import default_pace
from baton.scheduling.views import Demand, Policy
from baton.simulate.cluster import Cluster
from baton.simulate.profile import Profile, WorkerProfile
from baton.simulate.request import Request
from baton.simulate.targets import Targets

COST = CostModel(step=0.035, prefill_token=0.0019, decode_stream=0.0016, transfer_token=1e-5)
PACE = default_pace(COST)
WORKER = WorkerProfile(COST, 2 * PACE, 32, kv_total_tokens=90_000, max_streams=128, noise=0.1, pace=PACE)
PROMPT, OUTPUT, SECONDS = 200, 64, 100


def serve(rate: float, lines: int) -> tuple[float, float]:
    """Returns the share of requests within their targets, and all tokens a second."""
    cluster, rng = Cluster(Profile("test", WORKER, WORKER), 1, 1, Policy(), block_size=32), random.Random(0)
    arrivals = sorted(rng.uniform(0, SECONDS) for _ in range(round(rate * SECONDS)))
    flex_tokens = []

    def stop() -> None:
        flex_tokens.extend(worker.flex.tokens for worker in cluster.workers)
        cluster.flex.waiting.clear()

    cluster.submit_flex([Demand(PROMPT, OUTPUT)] * lines)
    cluster.clock.call_at(SECONDS, stop)
    jobs = cluster.replay(Request(at, PROMPT, OUTPUT) for at in arrivals)
    assert not any(
        view.flex.streams or view.flex.kv_tokens or view.flex.prefill_tokens for view in cluster.fleet.workers
    )
    good = sum(map(Targets(COST).is_good, jobs)) / max(1, len(jobs))
    return good, (sum(flex_tokens) + len(jobs) * (PROMPT + OUTPUT)) / SECONDS


@pytest.mark.parametrize("load", [0.3, 0.7])
def test_an_endless_batch_fills_the_spare_time_and_others_keep_their_targets(load):
    _, batch_alone = serve(0, lines=1000)
    rate = load * batch_alone / (PROMPT + OUTPUT)

    (good_alone, _), (good, tokens) = serve(rate, lines=0), serve(rate, lines=1000)

    assert batch_alone > 0.9 * 2 / COST.prefill_token
    assert good >= good_alone - 0.02
    assert tokens >= 0.9 * batch_alone
