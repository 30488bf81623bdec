"""The engine's scheduler, jobs and connector, a step at a time, with each kind of cache and of scheduling."""

import itertools
import random
import time

import pytest
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from baton.engine.stepping.plan_inputs import as_prefill
from baton.v1 import types_pb2 as pb
from tests.support.made_up_model import BLOCK, WINDOW, continuation
from tests.support.step_bench import LAYERS, Bench, log_of

pytestmark = pytest.mark.thorough

SET_UPS = [each for each in itertools.product(LAYERS, ("plain", "async", "ngram")) if each != ("state", "ngram")]


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(1, 250), k=length)


def start_hand_off(context, generation, prompt, max_tokens=6, n=1, lease_seconds=100.0, **sampling):
    held = context.run(log_of(prompt, max_tokens, n, **sampling), hold=True)
    earlier = [context.tokens(held, choice) for choice in range(n)]
    log = log_of(prompt, max_tokens, n, earlier, **sampling)
    return held, generation.submit(log, handle=context.handles[held], lease_seconds=lease_seconds)


@pytest.mark.parametrize(("layers", "mode"), SET_UPS)
def test_a_hand_off_continues_the_log_from_the_handle(layers, mode):
    context, generation = Bench(layers, mode), Bench(layers, mode)
    # The same whole blocks twice: then the reader has all of the handle already.
    for length, n in ((1, 1), (BLOCK - 1, 2), (2 * BLOCK, 1), (2 * BLOCK, 1), (BLOCK + 1, 3), (5 * BLOCK + 7, 3)):
        prompt = prompt_of(length, length)
        held, job = start_hand_off(context, generation, prompt, n=n)
        generation.finish()
        for choice in range(n):
            assert context.tokens(held, choice) + generation.tokens(job, choice) == continuation(prompt, 6, choice)
        assert generation.usage(job).computed_tokens == 0
        context.obey(release=held)
        context.assert_empty()
        generation.assert_empty()


@pytest.mark.parametrize(("layers", "mode"), SET_UPS)
def test_any_mix_of_jobs_in_a_small_cache_ends_right_and_frees_everything(layers, mode):
    rng, context = random.Random(f"{layers} {mode}"), Bench(layers, mode)
    bench = Bench(layers, mode, blocks={"dense": 22, "only window": 21, "window": 62, "state": 26}[layers])
    bench.model.read_polls, expected = 2, {}
    for _ in range(30):
        prompt = prompt_of(rng.choice((0, 70, 150)), 1) + prompt_of(rng.randint(1, 90), rng.random())
        count, n, earlier = rng.randint(8, 90), rng.choice((1, 1, 3)), rng.choice((0, 1, 7))
        answers = [continuation(prompt, count, choice) for choice in range(n)]
        if earlier == 1:
            job = start_hand_off(context, bench, prompt, count, n)[1]
        else:
            job = bench.submit(log_of(prompt, count, n, [each[:earlier] for each in answers]))
        expected[job] = [each[earlier:] for each in answers]
        bench.step(rng.randrange(4))
        if rng.random() < 0.2:
            bench.obey(stop={"job_id": (stopped := rng.choice(list(expected)))})
            del expected[stopped]
    bench.finish()
    assert {job: [bench.tokens(job, each) for each in range(len(expected[job]))] for job in expected} == expected
    assert any(output.preemptions for outputs in bench.outputs.values() for output in outputs)
    bench.assert_empty()


@pytest.mark.parametrize(("layers", "mode"), SET_UPS)
def test_prefills_go_on_in_small_chunks_beside_a_stream_that_misses_no_step(layers, mode):
    bench = Bench(layers, mode)
    stream = bench.submit(log_of(prompt_of(5), 500))
    bench.step(3)
    bench.model.steps.clear()
    jobs = [bench.submit(log_of(prompt_of(length, length), 1)) for length in (150, 210)]
    bench.step(30)
    assert [bench.tokens(job) for job in jobs] == [continuation(prompt_of(length, length), 1) for length in (150, 210)]
    assert all(f"{stream}/0" in step for step in bench.model.steps)
    assert max(sum(step.values()) - step[f"{stream}/0"] for step in bench.model.steps) <= 26 + 3


@pytest.mark.parametrize("mode", ["plain", "async"])
def test_no_step_has_more_adapters_than_the_engine_has_slots(mode):
    rng, bench, adapters, expected = random.Random(mode), Bench(mode=mode, flags=["--enable-lora"]), {}, {}
    for length in (500, 150, 140, 300, 30, 20, 200, 10):  # each may pass a prefill that has begun
        log, number = log_of(prompt := prompt_of(length, length), rng.choice((1, 9))), 1 + len(adapters) % 3
        log.adapter.CopyFrom(pb.Adapter(engine_name=f"adapter {number}", engine_id=number, path="unread"))
        job = bench.start(log)
        adapters[f"{job}/0"], expected[job] = number, continuation(prompt, log.max_tokens)
        bench.step(2)
    bench.finish()
    assert {job: bench.tokens(job) for job in expected} == expected
    assert {len({adapters[request] for request in step}) for step in bench.model.steps if step} == {1}


def test_a_step_with_an_adapter_is_planned_and_learned_as_one():
    bench, learned, log = Bench(flags=["--enable-lora"]), [], log_of(prompt_of(400), 1)
    fit = bench.scheduler.fit
    fit._adapter_token, fit.add_step = 0.001, lambda work, seconds: learned.append(work)
    log.adapter.CopyFrom(pb.Adapter(engine_name="adapter", engine_id=1, path="unread"))
    bench.start(log)
    bench.step()
    assert [(work.prefill_tokens, work.has_adapter) for work in learned] == [(100, True)]


def test_a_steady_flow_for_one_adapter_does_not_starve_another():
    def start(number):
        log = log_of(prompt_of(5), 12)
        log.adapter.CopyFrom(pb.Adapter(engine_name=f"adapter {number}", engine_id=number, path="unread"))
        return bench.start(log)

    bench = Bench(flags=["--enable-lora"])
    start(1)
    bench.step(2)
    other = start(2)
    bench.scheduler.requests[f"{other}/0"].baton.waiting_since -= 60
    for _ in range(10):
        bench.step(4)
        start(1)
    assert len(bench.tokens(other)) == 12


def test_a_preempted_stream_is_not_taken_for_a_late_prompt():
    bench = Bench(blocks=22)
    jobs = [bench.submit(log_of(prompt_of(250, seed), 200), waited_seconds=60) for seed in range(2)]
    requests = [bench.scheduler.requests[f"{job}/0"] for job in jobs]
    while not (preempted := [each for each in requests if each.num_preemptions]):
        assert bench.scheduler.has_unfinished_requests()
        bench.step()
    assert as_prefill(preempted[0], 0, bench.scheduler.fit.model, time.monotonic()).waited_seconds < 60


@pytest.mark.parametrize("mode", ["plain", "async"])
def test_a_worker_that_only_prefills_takes_no_prompt_for_a_stream(mode):
    bench = Bench(mode=mode)
    for length in (190, 500):
        bench.submit(log_of(prompt_of(length, length)), hold=True)
    bench.finish()
    assert min([sum(step.values()) for step in bench.model.steps if step][:-1]) >= 190


@pytest.mark.parametrize(("first_step_seconds", "second_chunk"), [(0.2, 350), (1.0, 252), (3.0, 200)])
def test_a_lone_prompt_goes_on_in_long_steps_at_the_speed_of_its_first(first_step_seconds, second_chunk):
    bench = Bench()
    bench.scheduler.step_clock.go_by(lambda: first_step_seconds * len(bench.model.steps))
    bench.run(log_of(prompt_of(550), 1))
    assert [sum(step.values()) for step in bench.model.steps if step][:2] == [200, second_chunk]


def test_a_prompt_that_has_just_had_company_keeps_to_short_steps():
    bench = Bench()
    bench.scheduler.step_clock.go_by(lambda: len(bench.model.steps))
    bench.submit(log_of(prompt_of(10, 1), 1))
    bench.run(log_of(prompt_of(550), 1))
    assert max(sum(step.values()) for step in bench.model.steps) == 200


def test_the_wait_for_the_step_under_way_counts_towards_a_deadline():
    bench, job = Bench(), pb.Job(job_id="job", log=log_of(prompt_of(5)), waited_seconds=1)
    bench.obey(submit={"job": job, "sent_at": 100.0})
    assert bench.scheduler.requests["job/0"].baton.waiting_since == 99


@pytest.mark.parametrize(("caller", "winner"), [("one", "long"), ("another", "short")])
def test_a_priority_passes_only_the_prompts_of_its_own_caller(caller, winner):
    bench, urgent = Bench(), log_of(prompt_of(400), 1)
    urgent.priority = -1000
    jobs = {
        bench.submit(urgent, caller="one"): "long",
        bench.submit(log_of(prompt_of(50, 1), 1), caller=caller): "short",
    }
    bench.finish()
    assert jobs[next(iter(bench.outputs))] == winner


@pytest.mark.parametrize(("pace", "is_cut"), [(0, False), (60, False), (0.004, True), (0.001, False)])
def test_steps_are_cut_for_a_stream_that_is_behind_a_pace_that_it_could_keep(pace, is_cut):
    bench = Bench()
    stream = bench.submit(log_of(prompt_of(5), 500), own_pace_seconds=pace)
    bench.step(3)
    bench.scheduler.requests[f"{stream}/0"].baton.first_output_at -= 1
    bench.submit(log_of(prompt_of(400), 1))
    bench.step()
    assert (sum(bench.model.steps[-1].values()) < 20) == is_cut


@pytest.mark.parametrize(("lead", "chunk"), [(60, 55), (-60, 26)])
def test_a_late_prompt_gets_longer_steps_unless_any_stream_is_far_behind_its_pace(lead, chunk):
    bench = Bench()
    streams = [bench.submit(log_of(prompt_of(5), 500)) for _ in range(2)]
    bench.step(3)
    for stream, seconds in zip(streams, (lead, 60), strict=True):
        bench.scheduler.requests[f"{stream}/0"].baton.first_output_at += seconds
    bench.scheduler.gaps = bench.scheduler.gaps._replace(longest=0.0805)
    late = bench.submit(log_of(prompt_of(400), 1), waited_seconds=60)
    bench.step()
    assert bench.model.steps[-1][f"{late}/0"] == chunk


@pytest.mark.parametrize(("earlier", "is_first"), [(None, False), ([[7]], True)])
def test_a_patient_request_lets_others_pass_only_before_its_first_token(earlier, is_first):
    bench, fields = Bench(), {"first_token_target_seconds": 100}
    patient = bench.submit(log_of(prompt_of(300), 2, earlier=earlier), own_first_token_seconds=1000, **fields)
    bench.submit(log_of(prompt_of(300, 1), 1), **fields)
    bench.finish()
    assert (next(iter(bench.outputs)) == patient) == is_first


def test_time_in_the_routers_queue_counts_towards_a_deadline():
    bench = Bench()
    fields = {"first_token_target_seconds": 100}
    jobs = [bench.submit(log_of(prompt_of(300, wait), 1), waited_seconds=wait, **fields) for wait in (0, 50, 200)]
    bench.finish()
    assert list(bench.outputs) == [jobs[1], jobs[0], jobs[2]]


@pytest.mark.parametrize("layers", LAYERS)
def test_the_router_expects_the_hits_that_the_engine_finds(layers):
    rng, bench, prompts, hits = random.Random(layers), Bench(layers, blocks=90), [[]], 0
    for _ in range(40):
        earlier = rng.choice(prompts[-6:])
        prompt = earlier[: rng.choice((400, 400, rng.randrange(300)))] + prompt_of(rng.randint(1, 150), rng.random())
        job = bench.submit(log_of(prompt, 2))
        hashes = bench.scheduler.requests[f"{job}/0"].block_hashes[: (len(prompt) - 1) // BLOCK]
        expected = bench.index.match(list(map(maybe_convert_block_hash, hashes)), bench.shape.hit_blocks).blocks(0)
        bench.finish()
        assert bench.tokens(job) == continuation(prompt, 2)
        assert bench.usage(job).cached_tokens == expected * BLOCK
        prompts.append(prompt)
        hits += expected > 0
    assert hits > 15


@pytest.mark.parametrize(
    ("layers", "total_blocks", "blocks_at_500_tokens"),
    [("dense", 399, 16), ("window", 399, 16 + 2 * 4), ("only window", 399, 4), ("state", 399, 16 + 2 * 2)],
)
def test_the_room_that_a_router_counts_is_what_a_stream_takes_at_most(layers, total_blocks, blocks_at_500_tokens):
    bench, prompt_tokens = Bench(layers), 3 * WINDOW
    assert (bench.info.kv_total_tokens, bench.shape.room(500)) == (total_blocks * BLOCK, blocks_at_500_tokens * BLOCK)
    job, spare = bench.submit(log_of(prompt_of(prompt_tokens), 200)), []
    while len(bench.tokens(job)) < 199:
        bench.step()
        if len(tokens := bench.tokens(job)) > 1:
            spare.append(bench.shape.room(prompt_tokens, len(tokens) - 1) - bench.stats.kv_used_tokens)
    assert min(spare) == 0


@pytest.mark.parametrize("mode", ["plain", "async"])
def test_a_busy_worker_learns_what_a_transfer_costs(mode):
    context, generation = Bench(mode=mode), Bench(mode=mode)
    generation.model.read_polls = 3
    generation.submit(log_of(prompt_of(5), 500))
    generation.step(3)
    start_hand_off(context, generation, prompt_of(100))
    generation.step(10)
    assert generation.scheduler.fit.model.transfer_token > 0


@pytest.mark.parametrize(("sampling", "speculates"), [({"temperature": 0}, True), ({}, True), ({"seed": 1}, False)])
def test_only_a_seeded_request_gets_no_drafts(sampling, speculates):
    context, generation = Bench(mode="ngram"), Bench(mode="ngram")
    start_hand_off(context, generation, prompt_of(BLOCK + 1), 20, n=2, **sampling)
    generation.finish()
    assert bool(context.model.drafts_checked + generation.model.drafts_checked) == speculates


def test_a_parameter_that_speculation_would_ignore_is_refused():
    bench = Bench(mode="ngram")
    (output,) = bench.outputs[bench.run(log_of([1, 2], logit_bias={5: 1.0}))]
    assert (output.failure.code, "speculative decoding" in output.failure.message) == (pb.FAILURE_CODE_INVALID, True)


@pytest.mark.parametrize("mode", ["plain", "async"])
def test_blocks_that_arrive_after_their_lease_are_neither_used_nor_cached(mode):
    context, generation = Bench(mode=mode), Bench(mode=mode)
    generation.model.read_polls = 5
    _, job = start_hand_off(context, generation, prompt_of(3 * BLOCK))
    generation.step(2)
    generation.obey(renew={"job_id": job, "valid_until": 0})
    generation.step(10)
    assert [output.failure.code for output in generation.outputs[job]] == [pb.FAILURE_CODE_BAD_HANDLE]
    assert not generation.index
    generation.assert_empty()


@pytest.mark.parametrize("layers", LAYERS)
def test_held_blocks_are_counted_until_their_release(layers):
    bench = Bench(layers)
    job = bench.run(log_of(prompt_of(9 * BLOCK + 1)), hold=True)
    bench.step(3)
    assert bench.stats.kv_held_tokens == bench.stats.kv_used_tokens > 0
    bench.obey(release=job)
    bench.assert_empty()


@pytest.mark.parametrize("mode", ["plain", "async"])
def test_the_other_choices_of_a_hand_off_copy_the_last_block_from_its_pin(mode):
    bench, prompt = Bench(mode=mode), prompt_of(2 * BLOCK + 20)
    job = bench.run(log_of(prompt, n=3), hold=True)
    assert [bench.tokens(job, each) for each in range(3)] == [continuation(prompt, 1, each) for each in range(3)]
    assert sum(sum(step.values()) for step in bench.model.steps) == len(prompt) + 2


def test_a_prefill_ends_its_choice_only_where_decoding_would_have():
    bench, prompt = Bench(), prompt_of(9)
    (token,) = continuation(prompt, 1)
    repeating = next([each] for each in range(1, 250) if continuation([*prompt, each], 1) == [each])
    repetition = {"max_pattern_size": 1, "min_pattern_size": 1, "min_count": 2}
    for log, ending in [
        (log_of(prompt, 2), ("", 0)),
        (log_of(prompt, 1), ("length", 0)),
        (log_of(prompt_of(599), 9), ("length", 0)),
        (log_of(prompt, 9, stop_token_ids=[token]), ("stop", token)),
        (log_of(prompt, 9, earlier=[repeating], repetition_detection=repetition), ("repetition", 0)),
    ]:
        (output,) = bench.outputs[bench.run(log, hold=True)]
        assert (output.finish_reason, output.stop_token_id) == ending


def test_a_log_without_parameters_or_with_an_unreadable_handle_fails_alone():
    bench, bare = Bench(), pb.TokenLog(prompt_token_ids=[1, 2], choices=[{}], max_tokens=3)
    jobs = bench.run(bare), bench.run(log_of([1, 2]), handle=b"\xc1")
    assert [bench.outputs[job][0].failure.code for job in jobs] == [pb.FAILURE_CODE_INVALID] * 2
    assert bench.tokens(bench.run(log_of([1, 2]))) == continuation([1, 2], 4)


@pytest.mark.parametrize("mode", ["plain", "async"])
def test_an_engine_that_only_holds_blocks_does_not_spin(mode):
    bench = Bench(mode=mode)
    bench.run(log_of([1, 2]), hold=True)
    assert bench.stats.kv_held_tokens > 0
    assert bench._loop.idle_seconds() > 0
