"""Pins and fetches between two of vLLM's real schedulers. The made-up model fails on any wrong block."""

import random

import pytest

from tests.support.made_up_model import BLOCK, continuation
from tests.support.step_bench import Bench, log_of

pytestmark = pytest.mark.thorough

MODES = ("plain", "async", "ngram")
PROMPT = random.Random(0).choices(range(1, 250), k=5 * BLOCK + 9)


def sources(usage):
    return usage.cached_tokens - usage.pulled_tokens, usage.pulled_tokens, usage.computed_tokens


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("n", [1, 3])
def test_a_next_turn_fetches_the_last_answer_and_only_what_it_lacks(mode, n):
    holder, reader = Bench(mode=mode), Bench(mode=mode)
    history = PROMPT + holder.tokens(holder.run(log_of(PROMPT, 2 * BLOCK)))
    reader.run(log_of(PROMPT[: 2 * BLOCK + 1]))
    log = log_of([*history, 7, 8, 9], 5, n)

    pin, handle = holder.pin(log)
    job = reader.run(log, handle=handle.opaque)

    assert [reader.tokens(job, each) for each in range(n)] == [
        continuation([*history, 7, 8, 9], 5, c) for c in range(n)
    ]
    assert sources(reader.usage(job)) == (2 * BLOCK, 5 * BLOCK, 12)
    assert holder.stats.kv_held_tokens == 7 * BLOCK
    holder.obey(release=pin)
    holder.assert_empty()
    reader.assert_empty()


@pytest.mark.parametrize("mode", MODES)
def test_a_prefill_can_start_from_a_pin_and_be_handed_off(mode):
    holder, context = Bench(mode=mode), Bench(mode=mode)
    holder.run(log_of(PROMPT[: 3 * BLOCK + 1]))
    pin, handle = holder.pin(log_of(PROMPT))

    held = context.run(log_of(PROMPT), hold=True, handle=handle.opaque)
    job = holder.run(log_of(PROMPT, earlier=[context.tokens(held)]), handle=context.handles[held])

    assert context.tokens(held) + holder.tokens(job) == continuation(PROMPT, 4)
    assert sources(context.usage(held)) == (0, 3 * BLOCK, 2 * BLOCK + 9)
    holder.obey(release=pin)
    context.obey(release=held)
    holder.assert_empty()
    context.assert_empty()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("steps", [4, 20, 30])
def test_a_running_stream_moves_with_its_last_partial_block(mode, steps):
    holder, reader = Bench(mode=mode), Bench(mode=mode)
    running = holder.submit(log_of(PROMPT, 150))
    holder.step(steps)
    at_pin = holder.tokens(running)
    pin, handle = holder.pin(log_of(PROMPT, 150, earlier=[at_pin]), running)
    holder.obey(stop={"job_id": running})
    earlier = holder.tokens(running)
    holder.run(log_of([3] * 500))  # which would take the blocks, were they free

    job = reader.run(log_of(PROMPT, 150, earlier=[earlier]), handle=handle.opaque)

    assert earlier + reader.tokens(job) == continuation(PROMPT, 150)
    assert reader.usage(job).computed_tokens == len(earlier) - len(at_pin)
    holder.obey(release=pin)
    holder.assert_empty()


def test_pinned_blocks_outlast_a_flood():
    holder, reader = Bench(blocks=22), Bench()
    holder.run(log_of(PROMPT))
    _, handle = holder.pin(log_of(PROMPT))
    for token in (1, 2, 3):
        holder.run(log_of([token] * 400))

    assert reader.tokens(reader.run(log_of(PROMPT), handle=handle.opaque)) == continuation(PROMPT, 4)


def test_a_salt_or_another_prefix_finds_nothing_to_pin():
    holder, salted = Bench(), log_of(PROMPT)
    salted.params.cache_salt = "team a"
    holder.run(salted)
    other = log_of(PROMPT)
    other.params.cache_salt = "team b"

    assert [holder.pin(log)[1].token_count for log in (log_of(PROMPT), other, salted)] == [0, 0, 5 * BLOCK]


@pytest.mark.parametrize("layers", ["window", "state"])
def test_a_cache_that_forgets_tokens_lends_nothing(layers):
    holder = Bench(layers)
    holder.run(log_of(PROMPT))

    assert (holder.info.can_pin, holder.pin(log_of(PROMPT))[1].token_count) == (False, 0)
