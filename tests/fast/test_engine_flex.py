"""Flex work under vLLM's real scheduler. The made-up model fails on any wrong block."""

import itertools
import random
import time
from unittest.mock import patch

import pytest

from baton.v1 import types_pb2 as pb
from tests.support.made_up_model import BLOCK, continuation
from tests.support.step_bench import LAYERS, Bench, log_of

pytestmark = pytest.mark.thorough

SET_UPS = [each for each in itertools.product(LAYERS, ("plain", "async", "ngram")) if each != ("state", "ngram")]


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(1, 250), k=length)


def tokens_in(step, job):
    return step.get(f"{job}/0", 0)


def steps_to_first_token(bench, prompt):
    job, before = bench.submit(log_of(prompt, 20)), len(bench.model.steps)
    while not bench.outputs[job]:
        bench.step()
    return next(index for index, step in enumerate(bench.model.steps[before:]) if tokens_in(step, job))


@pytest.mark.parametrize(("layers", "mode"), SET_UPS)
def test_any_mix_of_tiers_in_a_small_cache_ends_right_and_frees_everything(layers, mode):
    rng, expected, flex = random.Random(f"{layers} {mode}"), {}, []
    bench = Bench(layers, mode, blocks={"dense": 22, "only window": 21, "window": 62, "state": 26}[layers])
    for _ in range(30):
        prompt = prompt_of(rng.choice((0, 70, 150)), 1) + prompt_of(rng.randint(1, 90), rng.random())
        count, n, is_flex = rng.randint(8, 60), rng.choice((1, 1, 3)), rng.random() < 0.6
        job = bench.submit(log_of(prompt, count, n), is_flex=is_flex)
        expected[job] = [continuation(prompt, count, choice) for choice in range(n)]
        flex += [job] * is_flex
        bench.step(rng.randrange(6 if mode == "ngram" else 25))
        if rng.random() < 0.15:
            bench.obey(stop={"job_id": (stopped := rng.choice(list(expected)))})
            del expected[stopped]
    bench.finish()
    assert {job: [bench.tokens(job, each) for each in range(len(expected[job]))] for job in expected} == expected
    assert any(output.preemptions for job in flex for output in bench.outputs[job])
    bench.assert_empty()
    assert (bench.stats.kv_flex_tokens, bench.stats.flex_running, bench.stats.flex_waiting) == (0, 0, 0)


@pytest.mark.parametrize("mode", ["plain", "async"])
def test_flex_work_pauses_for_a_prompt_keeps_its_kv_and_fills_the_steps_of_a_stream(mode):
    bench = Bench(mode=mode)
    stream, long = (bench.submit(log_of(prompt_of(n, n), 50), is_flex=True) for n in (5, 540))
    bench.step(1)
    bench.model.steps.clear()
    other = bench.submit(log_of(prompt_of(300), 8))
    bench.finish()

    steps = [step for step in bench.model.steps if tokens_in(step, other)]
    assert bench.model.steps[0] == steps[0]
    assert steps[0] == {f"{other}/0": 200}
    assert tokens_in(steps[1], other) == 100
    assert 16 <= tokens_in(steps[1], long) <= 100  # flex work fills the step of its last chunk
    assert all(tokens_in(step, stream) and 16 <= tokens_in(step, long) <= 34 for step in steps[-7:])
    assert bench.tokens(long) == continuation(prompt_of(540, 540), 50)
    assert not any(output.preemptions for job in (stream, long) for output in bench.outputs[job])


@pytest.mark.parametrize("mode", ["plain", "async"])
@pytest.mark.parametrize(("blocks", "jobs", "length"), [(30, 4, 150), (400, 16, 5)], ids=["blocks", "slots"])
def test_a_prompt_takes_the_room_of_flex_work_in_the_next_step(mode, blocks, jobs, length):
    bench, prompts = Bench(mode=mode, blocks=blocks), [prompt_of(length, seed) for seed in range(jobs)]
    flex = [bench.submit(log_of(prompt, 40), is_flex=True) for prompt in prompts]
    bench.step(8)
    assert bench.stats.flex_running == jobs

    assert steps_to_first_token(bench, prompt_of(400, 99)) == 0
    assert not bench.stats.preempted  # or the router would take the worker for full

    bench.finish()
    assert [bench.tokens(job) for job in flex] == [continuation(prompt, 40) for prompt in prompts]
    assert any(output.preemptions for output in bench.outputs[flex[-1]])
    assert not any(output.preemptions for output in bench.outputs[flex[0]])


def test_a_batch_evicts_neither_the_cached_nor_the_stored_prefixes_of_others():
    bench, prompts = Bench(blocks=64, kv_ram=4 << 20), [prompt_of(10 * BLOCK + 1, seed) for seed in range(4)]
    for prompt in prompts:
        bench.run(log_of(prompt, 1))
    stored = len(bench.tier_index)
    for seed in range(20):
        bench.submit(log_of(prompt_of(150, 10 + seed), 30), is_flex=True)
    bench.finish()

    assert len(bench.tier_index) == stored == 40
    usages = [bench.usage(bench.run(log_of(prompt, 1))) for prompt in prompts]
    assert {(usage.cached_tokens, usage.restored_tokens) for usage in usages} == {(10 * BLOCK, 0)}


def test_flex_work_gets_an_eighth_of_a_busy_cache_and_all_of_a_stale_one():
    bench = Bench(blocks=64)
    for seed in range(7):
        bench.run(log_of(prompt_of(10 * BLOCK + 1, seed), 1))
    for seed in range(12):
        bench.submit(log_of(prompt_of(BLOCK, 10 + seed), 30), is_flex=True)
    bench.step(10)
    assert bench.stats.flex_running == 4
    with patch("time.monotonic", return_value=time.monotonic() + 301):
        bench.step(10)
    assert bench.stats.flex_running == 12


def test_lines_that_arrive_together_compute_their_prefix_once_and_share_steps():
    bench, prefix = Bench(), prompt_of(12 * BLOCK)
    jobs = [bench.submit(log_of(prefix + prompt_of(10, seed), 1), is_flex=True) for seed in range(8)]
    bench.finish()
    assert [bench.usage(job).cached_tokens for job in jobs] == [0] + [len(prefix)] * 7
    assert len(bench.model.steps) <= 4


def test_flex_work_gives_its_adapters_slot_to_another_request():
    def start(number, **fields):
        log = log_of(prompt_of(5), 12)
        log.adapter.CopyFrom(pb.Adapter(engine_name=f"adapter {number}", engine_id=number, path="unread"))
        return bench.start(log, **fields)

    bench = Bench(flags=["--enable-lora"])
    flex = start(1, is_flex=True)
    bench.step(2)
    other = start(2)
    bench.finish()
    assert [list(step) for step in bench.model.steps[2:14]] == [[f"{other}/0"]] * 12
    assert bench.tokens(flex) == continuation(prompt_of(5), 12)
