"""What a worker hears of a request's deadlines, and what its record says of its wait."""

import asyncio

import pytest

from tests.support.stack import completion, until
from tests.support.world import simulate

TARGETS = {"x-llm-d-slo-ttft-ms": "1500", "x-llm-d-slo-tpot-ms": "62.5"}


@pytest.mark.parametrize(("headers", "expected"), [(TARGETS, (1.5, 0.0625)), ({"x-llm-d-slo-tpot-ms": "0"}, (0, 0))])
async def test_a_requests_own_targets_reach_its_worker_in_seconds(stack, headers, expected):
    worker = await stack.add_worker("generation")
    front = await stack.add_router()
    async with front.stream(completion(10**5), **headers):
        await until(lambda: worker.engine.jobs)
        (job,) = (each.submit.job for each in worker.engine.jobs.values())
    assert (job.own_first_token_seconds, job.own_pace_seconds) == expected


@pytest.mark.parametrize("value", ["soon", "-1", "nan", "1e99", "5 ms"])
async def test_a_target_that_is_no_time_is_refused_by_name(front, value):
    reply = await front.http.post("/v1/completions", json=completion(), headers={"x-llm-d-slo-ttft-ms": value})
    assert (reply.status_code, "x-llm-d-slo-ttft-ms" in reply.text) == (400, True)


def test_the_wait_in_the_router_is_queue_time_and_counts_towards_the_deadline():
    async def scenario(world):
        call = world.call(max_tokens=10**4)
        await asyncio.sleep(19)
        (node,) = await world.start("generation")
        await world.until(lambda: node.engine.jobs)
        assert [19 <= each.submit.job.waited_seconds < 21 for each in node.engine.jobs.values()] == [True]
        assert 19 <= (await call.succeeds()).record.timings["queue_seconds"] < 21

    simulate(scenario)
