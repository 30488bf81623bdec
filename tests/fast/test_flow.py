"""The request flow, its checks on a worker's reply, and its bounds."""

import asyncio
import time

import pytest

from baton.v1 import types_pb2 as pb
from harness.scripted import ENDS_AT_ONCE, Script
from tests.support.world import simulate

FLEET = ("context-0", "generation-0")


def tamper(node, change, times=10**6):
    """Has `change` edit the node's next Prefill replies."""
    honest, left = node.context.Prefill, iter(range(times))

    async def prefill(request, context):
        reply = await honest(request, context)
        if next(left, None) is not None:
            change(reply)
        return reply

    node.context.Prefill = prefill


def test_a_request_is_prefilled_on_one_worker_and_decoded_on_another():
    async def scenario(world):
        context, generation = await world.start(*FLEET)
        record = (await world.call(n=4).succeeds()).record
        states = [step.state for step in record.timeline]
        assert states == ["queued", "prefilling", "transferring", "generating", "finished"]
        assert (record.context_worker, record.generation_workers) == ("context-0", ["generation-0"])
        assert (record.prompt_tokens, record.transferred_tokens, record.recomputed_tokens) == (20, 20, 0)
        assert (context.engine.submitted, generation.engine.submitted) == (1, 1)
        await world.assert_nothing_is_held()

    simulate(scenario, disaggregate="always")


@pytest.mark.parametrize(("fleet", "max_tokens"), [(FLEET, 2), (FLEET[1:], 1)])
def test_a_generation_worker_is_recorded_when_its_first_token_is_the_last(fleet, max_tokens):
    async def scenario(world):
        await world.start(*fleet)
        record = (await world.call(max_tokens=max_tokens).succeeds()).record
        assert record.generation_workers == ["generation-0"]
        assert [step.state for step in record.timeline[-2:]] == ["generating", "finished"]
        await world.assert_nothing_is_held()

    simulate(scenario, disaggregate="always")


def test_the_first_token_does_not_wait_for_the_transfer():
    async def scenario(world):
        await world.start(*FLEET, transfers_wait=True)
        call = world.call()
        await asyncio.sleep(0.1)
        assert (call.record.state, call.tokens) == ("transferring", [call.expected[0][:1]])

    simulate(scenario, disaggregate="always")


@pytest.mark.parametrize("options", [{"max_tokens": 1}, {"stop_after": 1}, {"prompt": [ENDS_AT_ONCE, 5]}])
def test_a_request_that_ends_in_the_context_phase_needs_no_params(options):
    async def scenario(world):
        context, generation = await world.start(*FLEET)
        tamper(context, lambda reply: reply.ClearField("disaggregated_params"))
        call = await world.call(**options).succeeds()
        assert (generation.engine.submitted, context.engine.submitted, call.record.generation_workers) == (0, 1, [])
        await world.assert_nothing_is_held(0.05)

    simulate(scenario, disaggregate="always")


def params_with(**fields):
    return lambda reply: reply.disaggregated_params.MergeFrom(pb.DisaggregatedParams(**fields))


BAD_REPLIES = {
    "results has 0 entries": lambda reply: reply.ClearField("results"),
    "results has 2 entries": lambda reply: reply.results.add(),
    "results[0].job_id": lambda reply: setattr(reply.results[0], "job_id", "other"),
    "results[0].choice": lambda reply: setattr(reply.results[0], "choice", 3),
    "results[0].token_ids": lambda reply: reply.results[0].ClearField("token_ids"),
    "results[0].finish_reason": lambda reply: setattr(reply.results[0], "finish_reason", "?"),
    "disaggregated_params is missing": lambda reply: reply.ClearField("disaggregated_params"),
    ".request_type": params_with(request_type=pb.REQUEST_TYPE_GENERATION_ONLY),
    ".context_request_id": lambda reply: reply.disaggregated_params.ClearField("context_request_id"),
    ".disaggregated_request_id": params_with(disaggregated_request_id="other"),
    ".first_token": params_with(first_token=pb.Output(token_ids=[7])),
    ".handle is missing": lambda reply: reply.disaggregated_params.ClearField("handle"),
    ".handle has expired": params_with(handle=pb.KvHandle(expires_in_seconds=-1)),
    ".handle is bound to another prompt": params_with(handle=pb.KvHandle(token_digest=b"other")),
    ".incarnation": params_with(incarnation="earlier"),
    ".fingerprint.dtype": params_with(fingerprint=pb.Fingerprint(dtype="float16")),
    ".fingerprint.protocol_version": params_with(fingerprint=pb.Fingerprint(protocol_version=9)),
}


@pytest.mark.parametrize("field", BAD_REPLIES)
def test_a_bad_reply_names_its_field_and_worker(field):
    async def scenario(world):
        context, generation = await world.start(*FLEET)
        tamper(context, BAD_REPLIES[field])
        error = (await world.call().ended()).request.error
        assert error.status in (502, 503)
        assert field in str(error)
        assert "context-0" in str(error)
        assert not generation.engine.submitted
        await world.assert_nothing_is_held()

    simulate(scenario, disaggregate="always", max_retries=0)


@pytest.mark.parametrize("field", BAD_REPLIES)
def test_a_request_outlives_a_worker_whose_replies_are_bad(field):
    async def scenario(world):
        context, _ = await world.start(*FLEET)
        tamper(context, BAD_REPLIES[field])
        assert (await world.call().succeeds()).record.transferred_tokens == 0

    simulate(scenario, disaggregate="always")


def test_a_replayed_handle_is_never_read():
    async def scenario(world):
        context, _ = await world.start(*FLEET)
        seen = []
        tamper(context, lambda reply: seen.append(reply.disaggregated_params.handle), times=1)
        await world.call().succeeds()
        tamper(context, lambda reply: reply.disaggregated_params.handle.CopyFrom(seen[0]), times=1)
        record = (await world.call().succeeds()).record
        assert sum("another prompt" in (step.note or "") for step in record.timeline) == 1

    simulate(scenario, disaggregate="always")


def test_a_handle_in_a_queue_keeps_its_lease():
    async def scenario(world):
        _, generation = await world.start(*FLEET, step_seconds=0.1)
        ahead = world.call(max_tokens=600)
        await world.until(lambda: len(ahead.tokens[0]) > 1)
        generation.script.transfers_wait = True
        call = world.call()
        await asyncio.sleep(45)
        generation.script.transfers_wait = False
        assert (await call.succeeds()).record.recomputed_tokens == 0

    simulate(scenario, disaggregate="always")


def test_a_worker_whose_transfers_fail_is_set_aside_and_tried_again():
    async def scenario(world):
        context, generation = await world.start(*FLEET, transfers_fail=True)
        assert (await world.call().succeeds()).record.recomputed_tokens > 0
        await world.call().succeeds()
        prefills = context.engine.submitted
        assert (await world.call().succeeds()).record.placement_reason == "transfers_failing"
        assert context.engine.submitted == prefills
        generation.script.transfers_fail = False
        await asyncio.sleep(31)
        assert (await world.call().succeeds()).record.transferred_tokens == 20

    simulate(scenario, disaggregate="always")


@pytest.mark.parametrize("survivor", FLEET)
def test_either_role_serves_whole_requests_alone(survivor):
    async def scenario(world):
        await world.start(survivor)
        record = (await world.call().succeeds()).record
        assert (record.placement, record.generation_workers) == ("local", [survivor])

    simulate(scenario)


def test_with_no_worker_a_request_waits_until_its_deadline():
    async def scenario(world):
        began = time.monotonic()
        assert "no worker" in await world.call().fails(503)
        assert 20 <= time.monotonic() - began < 21
        call = world.call()
        await asyncio.sleep(15)
        await world.start("generation-0")
        await call.succeeds()

    simulate(scenario, no_worker_seconds=20)


@pytest.mark.parametrize(("fault", "most_seconds"), [("kill", 0.05), ("freeze", 5.5), ("hang", 5.5), ("drain", 0.15)])
def test_a_lost_stream_goes_on_elsewhere_and_only_a_drain_brings_its_kv(fault, most_seconds):
    async def scenario(world):
        await world.start(*FLEET, "generation-1")
        call = world.call(max_tokens=200)
        await world.until(lambda: len(call.tokens[0]) > 10)
        node = world.nodes[call.record.generation_workers[0]]
        node.script.frozen = fault == "hang"
        {"kill": node.kill, "freeze": lambda: node.freeze(60), "drain": node.host.drain}.get(fault, int)()
        record = (await call.succeeds()).record
        assert len(set(record.generation_workers)) == 2
        prefillers = [step.worker for step in record.timeline if step.state == "prefilling"]
        assert prefillers == ["context-0", record.generation_workers[1] if fault == "drain" else "context-0"]
        assert record.timings["longest_gap_seconds"] < most_seconds  # of virtual time

    simulate(scenario, disaggregate="always")


def test_the_last_worker_finishes_its_streams_while_it_drains():
    async def scenario(world):
        (node,) = await world.start("generation-0")
        call = world.call(max_tokens=500)
        await world.until(lambda: call.tokens[0])
        node.host.drain()
        assert (await call.succeeds()).record.recomputed_tokens == 0

    simulate(scenario)


def test_a_stream_that_waited_to_move_goes_on_when_its_worker_is_back():
    async def scenario(world):
        (node,) = await world.start("generation-0", step_seconds=0.05)
        call = world.call(max_tokens=100)
        await world.until(lambda: call.tokens[0])
        node.host.drain()
        await world.until(lambda: world.router.queued)
        node.kill()
        await world.start("generation-0")
        await call.succeeds()
        await world.assert_nothing_is_held()

    simulate(scenario)


@pytest.mark.parametrize("delay", [1.9 + step / 50 for step in range(25)])
def test_a_request_that_races_with_sleep_succeeds(delay):
    async def scenario(world):
        nodes = [world.spawn(name, Script(), sleep_idle_seconds=2) for name in FLEET]
        await asyncio.sleep(delay)
        await world.call().succeeds()
        await asyncio.sleep(5)
        assert [node.host.state for node in nodes] == ["sleeping"] * 2
        await world.call().succeeds()

    simulate(scenario, disaggregate="always")


def test_a_router_that_is_far_behind_gets_merged_outputs_and_loses_nothing():
    async def scenario(world):
        await world.start("generation-0", step_seconds=1e-6)
        calls = [world.call(max_tokens=600, n=n) for n in (1, 2, 3)]
        for call in calls:
            await call.succeeds()
        assert sum(world.router.metrics.token_gap._counts) < 600

    simulate(scenario)
