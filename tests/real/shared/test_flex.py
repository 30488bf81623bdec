"""Flex requests that give way on real engines."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

from harness.requests import PENALTIES, SEEDED, complete, random_tokens
from tests.support.answers import comparable, joined, plain

LONG = {"max_tokens": 40, "ignore_eos": True, "return_token_ids": True}
REQUESTS = [
    complete(**LONG, **SEEDED, **PENALTIES, logprobs=2),
    complete(random_tokens(120, 0), **LONG, **SEEDED, n=2),
    complete(**SEEDED, structured_outputs={"regex": "([0-9]{3}🦄){6}"}, max_tokens=60),
]


def test_flex_streams_pause_for_other_prompts_and_give_the_same_answers(cluster):
    with ThreadPoolExecutor(8) as pool, contextlib.ExitStack() as stack:
        undisturbed = [comparable(joined(events)) for events in pool.map(cluster.events, REQUESTS)]
        streams = [stack.enter_context(cluster.stream(body | {"service_tier": "flex"})) for body in REQUESTS]
        cluster.wait_until(lambda: all(cluster.record(reply)["output_tokens"] for reply, _ in streams), "all decode")

        # Twice as many as there are workers, so that even a slow worker gets one.
        prompts = [complete(random_tokens(400), max_tokens=1) for _ in range(2 * len(cluster.workers()))]
        others = [cluster.record(reply) for reply in pool.map(cluster.post, prompts)]

        answers = [list(events) for _, events in streams]
        assert {event.data["service_tier"] for events in answers for event in events[:-1]} == {"flex"}
        assert [plain(joined(events)) for events in answers] == undisturbed
        records = [cluster.final_record(reply) for reply, _ in streams]
    assert {(each["placement_reason"], each["recomputed_tokens"]) for each in records} == {("flex", 0)}
    has_paused = [  # for nearly a whole prefill, which takes several steps
        flex["timings"]["longest_gap_seconds"] > 0.8 * other["timings"]["prefill_seconds"]
        for flex, other in itertools.product(records, others)
        if flex["prefill_workers"] == other["prefill_workers"]
    ]
    assert any(has_paused), (records, others)
    cluster.wait_until_nothing_is_held()
