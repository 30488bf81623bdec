"""The arithmetic of the benchmark: schedules, verdicts and goodput."""

import pytest

from baton.bench.calibration import Calibration, Unloaded, lengths_to_calibrate
from baton.bench.errors import BenchError
from baton.bench.goodput import Goodput, Targets, find_goodput
from baton.bench.load import Run
from baton.bench.outcome import Outcome
from baton.bench.prompts import Prompts
from baton.bench.schedule import poisson_schedule, trace_schedule
from baton.bench.summary import summarize
from baton.bench.workloads import WORKLOADS
from baton.common.trace import TraceRequest
from benchmarks.goodput.candidates import candidates
from benchmarks.goodput.measure import Contest
from benchmarks.goodput.plan import Plan, is_decided, parse_entry, parse_load, scaled
from benchmarks.goodput.report import ratio_to_best_peer
from benchmarks.goodput.results import Measurement, Results
from benchmarks.goodput.settings import Settings
from benchmarks.goodput.sweep import choose_settings

TARGETS = Targets(Calibration("tiny", [Unloaded(1100, 3.0, 0.25, 0.25), Unloaded(100, 1.0, 0.125, 0.125)]))


def seen(first_token: float = 1.0, gap: float = 0.1, tokens: int = 100, error: str | None = None) -> Outcome:
    return Outcome(
        tokens, first_token_seconds=first_token, total_seconds=2, gaps_seconds=[[0.1], [0.1, gap]], error=error
    )


@pytest.mark.parametrize(
    ("outcome", "verdict"),
    [
        (seen(first_token=5.0, gap=1.0), "good"),
        (seen(first_token=5.01), "slow_first_token"),
        (seen(gap=1.01), "stalled"),
        (seen(first_token=10.0, gap=1.5, tokens=600), "good"),
        (seen(first_token=10.01, tokens=600), "slow_first_token"),
        (seen(error="HTTP 429"), "failed"),
    ],
)
def test_a_request_is_judged_against_its_own_unloaded_times(outcome: Outcome, verdict: str) -> None:
    assert TARGETS.judge(outcome) == verdict


def test_by_the_mean_a_stream_makes_up_for_one_long_gap() -> None:
    outcomes = [seen(gap=1.8), seen(gap=2.0), seen(first_token=5.01), seen(error="HTTP 429")]
    assert list(map(TARGETS.is_good_on_average, outcomes)) == [True, False, False, False]
    summary = summarize([Run("short", 1, 0, outcomes[:1])], TARGETS)
    assert (str(summary.goodput), str(summary.goodput_by_mean_gap)) == ("below 1", "at least 1")


def test_goodput_lies_between_the_rates_that_held_and_failed() -> None:
    assert find_goodput({1: 1.0, 2: 1.0, 4: 0.6, 8: 0.0}, 0.9) == Goodput(2, 4, pytest.approx(2.5))
    assert str(find_goodput({1: 1.0, 2: 0.9}, 0.9)) == "at least 2"
    assert str(find_goodput({1: 0.8, 2: 0.5}, 0.9)) == "below 1"


def test_seeds_are_pooled_and_failures_count_against_the_share() -> None:
    runs = [Run("short", 1, 0, [seen(), seen()]), Run("short", 1, 1, [seen(), seen(error="HTTP 503")])]
    (row,) = summarize(runs, TARGETS).rates
    assert (row.good_share, row.good_share_by_seed, row.errors) == (0.75, [1.0, 0.5], {"HTTP 503": 1})


def test_a_calibration_refuses_what_it_did_not_measure() -> None:
    with pytest.raises(BenchError, match="one here has 1200"):
        TARGETS.calibration.check_covers("tiny", [100, 1200])
    with pytest.raises(BenchError, match="the server runs large"):
        TARGETS.calibration.check_covers("large", [100])
    assert lengths_to_calibrate(range(10, 10_001)) == [10, 100, 1000, 10_000]


def test_arrivals_are_poisson_at_the_stated_rate_and_follow_the_seed() -> None:
    times = [arrival.seconds for arrival in poisson_schedule("short", 2000, 4.0, seed=1).arrivals]
    assert times[-1] == pytest.approx(500, rel=0.01)
    longer_than_mean = sum(times[index + 1] - times[index] > 0.25 for index in range(1999))
    assert longer_than_mean / 1999 == pytest.approx(0.368, abs=0.03)
    first, again, other = (poisson_schedule("short", 5, 1, seed).arrivals for seed in (1, 1, 2))
    assert first == again != other


def test_every_third_mixed_prompt_is_long() -> None:
    bodies = [Prompts().body(WORKLOADS["mixed"](index)) for index in range(6)]
    assert [len(body["prompt"].split()) for body in bodies] == [100, 100, 1200] * 2


@pytest.mark.parametrize("workload", WORKLOADS)
def test_two_runs_share_no_prefix(workload: str) -> None:
    bodies = [Prompts().body(WORKLOADS[workload](0)) for _ in range(2)]
    texts = [body.get("prompt") or body["messages"][0]["content"] for body in bodies]
    assert texts[0].split()[:8] != texts[1].split()[:8]


def test_a_trace_keeps_its_shared_blocks_when_shrunk_and_stretched() -> None:
    trace = [TraceRequest(10, 1024, 40, (1, 2)), TraceRequest(14, 600, 2, (1, 3))]
    first, second = trace_schedule(trace, rate=2.0, shrink=8).arrivals
    assert (first.seconds, second.seconds) == (0, 1)
    assert (first.request.output_tokens, second.request.output_tokens) == (5, 1)
    prompts = Prompts()
    words = [prompts.body(arrival.request)["prompt"].split() for arrival in (first, second)]
    assert [len(prompt) for prompt in words] == [128, 75]
    assert words[0][:64] == words[1][:64]
    assert words[0][64:75] != words[1][64:]
    with pytest.raises(BenchError, match="arrive at once"):
        trace_schedule(trace[:1], None, 1)


def test_the_ratio_is_against_the_best_fair_peer_and_claims_only_what_was_bracketed() -> None:
    baton, unfair = Goodput(1.0, 2.0, 1.5), Goodput(9.0, None, None)
    peers = {"vllm": Goodput(0.4, 0.8, 0.5), "replicas": Goodput(None, 0.4, None), "pd-shipped": unfair}
    assert ratio_to_best_peer({"baton": baton} | peers) == "3.00 times"
    assert ratio_to_best_peer({"baton": baton, "vllm": Goodput(None, 0.5, None)}) == "at least 3.00 times"
    assert ratio_to_best_peer({"baton": baton, "vllm": Goodput(0.5, None, None)}) == "at most 3.00 times"


def test_only_rates_that_could_move_the_goodput_are_run() -> None:
    assert [rate for rate in (1, 3, 5) if not is_decided(rate, {2: 0.9, 4: 0.5}, 0.9)] == [3]


def test_a_rate_is_run_while_either_rule_needs_it() -> None:
    stalling = Measurement("vllm", "vllm", Settings(), runs=[Run("short", 2, 0, [seen(gap=1.8)])])
    stalling.runs.append(Run("short", 4, 0, [seen(gap=2.0)]))
    contest, load = Contest(Plan(bisect=True), None, TARGETS, save=None), parse_load("short=1,3,5")

    assert [rate for rate in load.rates if not contest._is_decided(stalling, load, rate)] == [1, 3]


def test_a_scaled_rate_of_one_fills_a_core_with_the_mixed_prefill() -> None:
    calibration = Calibration("tiny", [Unloaded(100, 0.1, 0.03, 0.03), Unloaded(1200, 1.3, 0.03, 0.03)])
    assert scaled(parse_load("chat=1,0.87/30x2"), calibration) == parse_load("chat=2,1.74/30x2")


@pytest.mark.parametrize(
    ("long_prefill_seconds", "steps"),
    [(2.4, [(100, 52), (125, 52), (163, 52)]), (1.2, [(200, 102), (250, 125), (325, 162)])],
)
def test_a_machine_that_prefills_faster_is_swept_with_larger_steps(long_prefill_seconds, steps) -> None:
    points = [Unloaded(100, 0.1, 1 / 32, 1 / 32), Unloaded(1200, long_prefill_seconds, 1 / 32, 1 / 32)]
    entries = [entry for each in candidates(Targets(Calibration("tiny", points))).values() for entry in each]
    assert [(each.settings.batch, each.settings.threshold) for each in entries if each.system == "vllm"] == steps
    assert all(parse_entry(entry.label) == entry for entry in entries)


def test_the_sweep_prefers_more_good_requests_and_then_more_room() -> None:
    def tried(batch: int, *outcomes: Outcome) -> Measurement:
        return Measurement(str(batch), "vllm", Settings(batch), runs=[Run("mixed", 1, 0, list(outcomes))])

    measurements = [tried(1, seen(0.1), seen(6)), tried(2, seen(4.9), seen(4.9)), tried(3, seen(4), seen(4))]
    assert choose_settings(Results({}, TARGETS, measurements)) == {"vllm": Settings(3)}
    with pytest.raises(BenchError, match="different loads"):
        choose_settings(Results({}, TARGETS, [*measurements, tried(4, seen())]))


def test_settings_survive_their_text_form() -> None:
    settings = Settings(96, 48, policy="round_robin", in_process=True)
    assert parse_entry(f"replicas:{settings}").settings == settings
