import argparse
import asyncio
import json
import random
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.cli import simulate
from baton.common.trace import TraceRequest
from baton.scheduling.cost import CostModel
from baton.scheduling.deadlines import default_pace
from baton.scheduling.views import Policy
from baton.simulate.batch import Batch
from baton.simulate.cluster import Cluster
from baton.simulate.errors import SimulationError
from baton.simulate.measured import load_profile
from baton.simulate.profile import Profile, WorkerProfile
from baton.simulate.request import Request
from baton.simulate.sizing import cache_needs
from baton.simulate.sweep import Experiment, advise, context_counts
from baton.simulate.targets import Targets
from baton.simulate.workload import Workload, from_trace
from benchmarks import simulated_goodput

COST = CostModel(step=0.03, prefill_token=2e-3, decode_stream=2e-3, transfer_token=1e-5)
WORKER = WorkerProfile(COST, default_pace(COST), block_size=128, kv_total_tokens=4096, max_streams=16)
PROFILE = Profile("test", WORKER, WORKER)
LISTED = {"cost": asdict(COST), "block_size": 128, "kv_total_tokens": 4096, "max_streams": 16}


def cluster(context: int, generation: int, *, always: bool = False, profile: Profile = PROFILE) -> Cluster:
    return Cluster(profile, context, generation, Policy(always), block_size=128)


def random_requests(seed: int, count: int = 25) -> list[Request]:
    rng, requests = random.Random(seed), []
    for _ in range(count):
        tokens, topic = rng.choice([1, 100, 128, 700, 2000, 5000]), rng.randrange(6)
        blocks = tuple(100 * topic + block for block in range(tokens // 128))
        requests.append(Request(rng.uniform(0, 20), tokens, rng.choice([1, 2, 60]), blocks, rng.choice([1, 1, 4])))
    return requests


def test_a_lone_request_takes_what_the_cost_model_says() -> None:
    [job] = cluster(1, 1, always=True).replay([Request(5.0, prompt_tokens=200, output_tokens=11)])

    assert job.first_token_seconds == pytest.approx(0.03 + 0.4)
    assert job.longest_gap == pytest.approx(0.002 + 0.032)
    assert job.finished_at == pytest.approx(5.43 + 0.002 + 10 * 0.032)


@pytest.mark.parametrize(("overlaps", "gap"), [(False, 0.034 + 0.2), (True, 0.034)])
def test_a_transfer_pauses_other_streams_unless_it_overlaps(overlaps: bool, gap: float) -> None:
    worker = replace(WORKER, cost=replace(COST, transfer_token=1e-3))
    fleet = cluster(1, 1, always=True, profile=Profile("slow link", worker, worker, overlaps))

    stream, _ = fleet.replay([Request(0, 1, 100), Request(1, 200, 5)])

    assert stream.longest_gap == pytest.approx(gap)


def test_cached_blocks_are_neither_computed_nor_sent_again_until_evicted() -> None:
    prompt = Request(0, 300, 2, blocks=(1, 2))
    flood = Request(20, 3968, 2, blocks=tuple(range(100, 131)))

    jobs = cluster(1, 1, always=True).replay(
        [prompt, replace(prompt, arrival_seconds=10), flood, replace(prompt, arrival_seconds=60)]
    )

    assert [(job.cached_tokens, job.transferred_tokens) for job in jobs] == [(0, 300), (256, 44), (0, 3968), (128, 172)]


def test_a_turn_finds_the_part_of_a_running_reply_that_it_quotes() -> None:
    fleet, quoted = cluster(0, 1), []
    first = fleet.submit(Request(0, 100, 200, blocks=(1, 2)))
    for seconds in (0.1, 0.24, 0.24 + 50 * 0.032):  # its first token comes at 0.23 s
        fleet.clock.call_at(seconds, lambda: quoted.append(fleet.quote(first)))
    second = fleet.submit(Request(2, 300, 1, blocks=(1, 3)))
    fleet.clock.run()

    assert (quoted, fleet.quote(first), second.cached_tokens) == ([0, 1, 51], 200, 128)


def test_a_flood_of_short_prompts_delays_a_long_one_but_does_not_starve_it() -> None:
    flood = [Request(0.2 * position, 100, 1) for position in range(400)]

    long, *shorts = cluster(0, 1).replay([Request(1, 1200, 1), *flood])

    assert COST.prefill_seconds(1200) < (long.first_token_seconds or 0) < 60
    assert sum(map(Targets(COST).first_token_holds, shorts[:50])) > 35  # the flood is an overload


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 10_000), st.integers(0, 2), st.integers(1, 3), st.booleans(), st.booleans())
def test_all_that_fits_ends_and_gives_its_load_back(
    seed: int, context: int, generation: int, always: bool, overlaps: bool
) -> None:
    fleet = cluster(context, generation, always=always, profile=replace(PROFILE, overlaps_transfers=overlaps))

    jobs = fleet.replay(random_requests(seed))

    for job in jobs:
        assert (job.finished_at is not None) == (job.first_token_at is not None) == (job.request.prompt_tokens < 5000)
    assert {(view.streams, view.kv_tokens, view.prefill_tokens) for view in fleet.fleet.by_slot.values()} == {(0, 0, 0)}
    assert len(fleet.directory.cached) <= (context + generation) * 4096 // 128


@pytest.mark.parametrize("seed", range(4))
def test_skipping_equal_steps_changes_no_result(seed: int, monkeypatch: pytest.MonkeyPatch) -> None:
    def times() -> list[float | None]:
        jobs = cluster(1, 1).replay(random_requests(seed))
        return [seconds for job in jobs for seconds in (job.first_token_at, job.longest_gap, job.finished_at)]

    skipping = times()
    monkeypatch.setattr(Batch, "steps_until_one_ends", lambda _: 1)

    assert times() == pytest.approx(skipping)


def test_auto_holds_a_mixed_load_that_always_does_not() -> None:
    def good_share(fleet: str) -> float:
        jobs = simulated_goodput.serve(fleet, "mixed", rate=1.3, requests=90, seeds=[0, 1])
        return sum(map(Targets(simulated_goodput.COST).is_good, jobs)) / len(jobs)

    assert good_share("always") < 0.9 < good_share("auto")


@pytest.mark.parametrize(("workload", "rate"), [("short", 4.4), ("mixed", 1.55), ("chat", 2.2)])
def test_goodput_holds_on_noisy_workers(workload: str, rate: float) -> None:
    """Each rate is within a tenth of the highest that holds. Raise it when a change to scheduling gains."""
    jobs = simulated_goodput.serve("auto", workload, rate, requests=300, seeds=[0, 1])
    assert sum(map(Targets(simulated_goodput.COST).is_good, jobs)) / len(jobs) > 0.9


def test_steps_that_outlast_the_pace_bound_every_streams_lag_and_longest_gap() -> None:
    pace = default_pace(COST)
    worker = replace(WORKER, gap_target=2 * pace, pace=pace, kv_total_tokens=50_000, max_streams=64)
    jobs = cluster(0, 1, profile=Profile("", worker, worker)).replay(Request(0.3 * each, 200, 20) for each in range(60))

    assert pace * 1.5 < max(job.longest_gap for job in jobs) <= 2 * pace + 1e-9
    assert max(job.finished_at - job.first_token_at for job in jobs) <= (20 + 5) * pace + 1e-9


def test_saturated_auto_keeps_up_with_two_replicas() -> None:
    auto, replicas = (simulated_goodput.saturated_tokens_per_second(f, 32, 4) for f in ("auto", "no context worker"))

    assert auto > 0.95 * replicas


def test_a_trace_is_stretched_shrunk_and_hashed_by_prefix() -> None:
    trace = [TraceRequest(7, 1100, 40, (1, 2, 3)), TraceRequest(8, 1024, 1, (1, 4)), TraceRequest(9, 1024, 8, (5, 2))]

    workload = from_trace(trace, engine_block_size=16, rate=0.5, shrink=4)

    first, second, third = workload.requests
    assert (workload.block_size, workload.rate) == (128, 0.5)
    assert (first.prompt_tokens, first.output_tokens, second.output_tokens) == (275, 10, 1)
    assert first.blocks[0] == second.blocks[0] and first.blocks[1] not in (second.blocks[1], third.blocks[1])


@pytest.mark.parametrize(
    ("gap_target", "count", "advice"),
    [(0.25, 5, "Disaggregation will not help"), (0.05, 12, "Deploy --context 1 --generation 1")],
)
def test_disaggregation_is_advised_when_chunks_cannot_keep_the_gap(gap_target: float, count: int, advice: str) -> None:
    worker = replace(WORKER, gap_target=gap_target, kv_total_tokens=50_000)
    workload = Workload([Request(1.5 * position, 400, 150) for position in range(count)], 128)
    experiment = Experiment(workload, Profile("test", worker, worker), 2, Policy(), Targets(COST, gap=gap_target))

    assert advise(list(experiment.sweep([0, 1], processes=1)), 0.9).startswith(advice)


def test_a_small_fleet_gets_every_split_and_a_large_one_a_spread() -> None:
    assert context_counts(4, PROFILE) == [0, 1, 2, 3]
    assert context_counts(1600, PROFILE) == list(range(0, 1600, 100))
    assert context_counts(12, replace(PROFILE, generation=replace(WORKER, group_size=4))) == [0, 4, 8]


async def test_a_profile_is_read_from_a_router_with_its_key() -> None:
    workers = [
        LISTED | {"role": "context", "state": "ready", "max_streams": 3, "gap_target_seconds": 0.5},
        LISTED | {"role": "generation", "state": "ready", "id": "g"},
        {"role": "generation", "state": "loading", "cost": None},
    ]

    async def describe(request: web.Request) -> web.Response:
        is_known = request.headers.get("Authorization") == "Bearer key"
        return web.json_response({"workers": workers}) if is_known else web.Response(status=401)

    app = web.Application()
    app.router.add_get("/admin/cluster", describe)
    async with TestServer(app) as server:
        url = str(server.make_url("/"))
        profile = await asyncio.to_thread(load_profile, url, "key")
        with pytest.raises(SimulationError, match="HTTP 401; check --api-key"):
            await asyncio.to_thread(load_profile, url)

    assert profile.context == replace(WORKER, max_streams=3, gap_target=0.5, pace=0.5)
    assert profile.generation == replace(WORKER, gap_target=1.75 * default_pace(COST), pace=default_pace(COST))


def run_command(folder: Path, *flags: str, trace: str | None = None, workers: list[Any] | None = None) -> int:
    lines = [{"timestamp": 0, "input_length": 600, "output_length": 9, "hash_ids": [1, 2]}]
    lines += [{"timestamp": 9000, "input_length": 5120, "output_length": 9, "hash_ids": list(range(10))}]
    (folder / "trace.jsonl").write_text(trace or "\n".join(map(json.dumps, lines)))
    (folder / "profile.json").write_text(json.dumps({"workers": [LISTED] if workers is None else workers}))
    parser = argparse.ArgumentParser()
    simulate.add_arguments(parser)
    paths = [folder / "trace.jsonl", "--profile", folder / "profile.json", "--output", folder / "out.json"]
    return simulate.run(parser.parse_args([*map(str, paths), "--workers", "3", *flags]))


def test_the_command_prints_writes_and_plots_each_split(tmp_path: Path, capsys: pytest.CaptureFixture[str]) -> None:
    assert run_command(tmp_path) == 0

    splits = json.loads((tmp_path / "out.json").read_text())["splits"]
    assert [(split["context"], split["good_share"]) for split in splits] == [(0, 0.5), (1, 0.5), (2, 0.5)]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert "No split reaches 90%: add workers or relax the targets. 1 of the requests" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "inputs", "cause"),
    [
        ((), {"trace": '\n{"timestamp": 0}'}, "line 2: Object missing required field `input_length`"),
        ((), {"workers": []}, "lists no ready worker"),
        ((), {"workers": [LISTED | {"block_size": 0}]}, "workers[0]: Expected `int` >= 1 - at `$.block_size`"),
        ((), {"workers": [LISTED | {"cost": {"step": -1}}]}, "cost.step must be 0 or more"),
        ((), {"workers": [LISTED | {"cost": {}}]}, "makes decoding or prefill free"),
        (("--profile", "missing.json"), {}, "cannot read the profile missing.json"),
        (("--context", "3"), {}, "leaves no generation worker"),
        ((), {"workers": [LISTED | {"group": {"size": 2}}]}, "must count whole groups"),
        (("--requests", "1", "--rate", "2"), {}, "no rate to change"),
    ],
)
def test_bad_input_names_its_cause(
    tmp_path: Path, capsys: pytest.CaptureFixture[str], flags: tuple[str, ...], inputs: dict[str, Any], cause: str
) -> None:
    assert run_command(tmp_path, *flags, **inputs) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(("in_lock_step", "counts"), [(True, [0, 2]), (False, [0, 1, 2, 3])])
def test_the_command_keeps_groups_whole_if_they_step_together(tmp_path: Path, in_lock_step, counts) -> None:
    group = {"id": "generation-0", "rank": 0, "size": 2, "in_lock_step": in_lock_step}
    assert run_command(tmp_path, "--workers", "4", workers=[LISTED | {"group": group}]) == 0
    assert [split["context"] for split in json.loads((tmp_path / "out.json").read_text())["splits"]] == counts


def conversations(count: int, turns: int) -> list[Request]:
    """Each turn adds a block to its conversation."""
    return [
        Request(
            40.0 * turn + 5 * each, 128 * (8 + turn) + 1, 2, tuple(100 * each + b for b in range(8 + turn)), 1, 0, each
        )
        for turn in range(turns)
        for each in range(count)
    ]


def test_a_tier_of_the_advised_size_keeps_what_the_engines_cannot():
    requests = conversations(8, 6)
    (need,) = cache_needs(Workload(requests, 128), [1.0])

    def computed(**tiers) -> int:
        jobs = cluster(0, 2, profile=replace(PROFILE, **tiers)).replay(requests)
        return sum(job.request.prompt_tokens - job.cached_tokens for job in jobs)

    least = 8 * (13 * 128 + 6)
    assert 8 * 12 * 128 <= need.cache_tokens <= 8 * 13 * 128
    assert computed() > 2 * least
    assert computed(disk_tokens=need.cache_tokens + 128) == least


def test_a_turn_waits_for_the_reply_before_it():
    first, second = cluster(0, 1).replay([Request(0, 1000, 50, conversation=0), Request(2, 10, 2, conversation=0)])
    assert second.arrived_at == pytest.approx(first.finished_at + 2)
