"""Whatever breaks and whenever, each token arrives once and in order, and nothing stays held."""

import asyncio
import itertools

import pytest

from baton.common.errors import RequestError
from baton.state.records import FINAL_STATES
from harness.scripted import ENDS_AT_ONCE
from tests.support.world import simulate

pytestmark = pytest.mark.thorough

FLEET = ("context-0", "generation-0")
LEASE_SECONDS = 10
HISTORY = list(range(1000, 1040))


def restart(world, node):
    node.kill()
    world.spawn(node.name)


def expire_handles(world, node):
    for name in list(node.context.handles._leases):
        node.context.handles._expire(name)


def break_transfers(world, node):
    node.script.transfers_fail = True
    asyncio.get_running_loop().call_later(0.01, setattr, node.script, "transfers_fail", False)


FAULTS = {
    "kill": lambda world, node: node.kill(),
    "restart": restart,
    "crash": lambda world, node: node.engine.crash(),
    "hang": lambda world, node: setattr(node.script, "frozen", True),
    "freeze": lambda world, node: node.freeze(7),
    "cut": lambda world, node: node.endpoint.cut(),
    "drain": lambda world, node: node.host.drain(),
    "expire": expire_handles,
    "break": break_transfers,
}


def cancel(call):
    call.request.end(RequestError(499, "the client went away"))


def check(call):
    assert sum(step.state in FINAL_STATES for step in call.record.timeline) == 1
    if call.record.state == "cancelled":
        assert call.tokens == [whole[: len(got)] for whole, got in zip(call.expected, call.tokens, strict=True)]
    else:
        assert (call.record.state, call.record.error, call.tokens) == ("finished", None, call.expected)


async def new_request(world):
    await world.start(*FLEET)
    return world.call(max_tokens=3, n=2)


async def next_turn(world):
    """Its prefill fetches the last answer from the generation worker."""
    await world.start(*FLEET, prefill_token=0.01)
    first = await world.call(HISTORY, max_tokens=40).succeeds()
    await asyncio.sleep(0.3)
    return world.call([*HISTORY, *first.tokens[0], 5], max_tokens=3, n=2)


async def moving_stream(world):
    (leaving,) = await world.start("generation-0", step_seconds=0.1, prefill_token=0.01)
    call = world.call(HISTORY, max_tokens=9)
    await world.start("generation-1", "generation-2", prefill_token=0.01)
    leaving.host.drain()
    return call


def at_every_turn(act, settle_seconds, begin=new_request, disaggregate="always"):
    """Runs one request again and again, acting one turn of the event loop later each time: at every await point."""

    async def scenario(world, turn):
        call = await begin(world)
        turns, loop = itertools.count(), asyncio.get_running_loop()
        loop.on_turn = lambda: next(turns) == turn and loop.call_soon(act, world, call)
        check(await call.ended())
        loop.on_turn = lambda: None
        await world.assert_nothing_is_held(settle_seconds)
        return next(turns) > turn

    for turn in itertools.count():
        if not simulate(lambda world, turn=turn: scenario(world, turn), disaggregate=disaggregate):
            assert turn > 10
            return


@pytest.mark.parametrize("mode", ["always", "auto"])
def test_a_cancel_at_any_await_point_frees_everything_at_once(mode):
    at_every_turn(lambda world, call: cancel(call), 0.1, disaggregate=mode)


@pytest.mark.parametrize("begin", [next_turn, moving_stream])
def test_a_cancel_during_a_fetch_or_a_move_leaves_no_pin(begin):
    at_every_turn(lambda world, call: cancel(call), 0.4, begin)


@pytest.mark.parametrize(
    ("begin", "name"),
    [
        *itertools.product((new_request, next_turn), FLEET),
        (moving_stream, "generation-0"),
        (moving_stream, "generation-1"),
    ],
)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_any_await_point_loses_nothing(fault, begin, name):
    # Only a holder that is out of reach, or whose reader has died, may have to wait for a lease to run out.
    settle_seconds = 0.3 if fault in ("drain", "expire", "break") else LEASE_SECONDS + 8 * (fault == "freeze") + 0.1
    at_every_turn(lambda world, call: FAULTS[fault](world, world.nodes[name]), settle_seconds, begin)


@pytest.mark.parametrize("seed", range(40))
def test_random_faults_and_cancels_under_load(seed):
    async def scenario(world):
        rng, calls = world.rng, []
        world.add_router()
        script = {"max_streams": 6, "prefill_token": 0.001, "has_disk": set() if seed % 4 > 1 else None}
        await world.start("context-0", "context-1", "generation-0", "generation-1", **script)
        for _ in range(60):
            node = rng.choice(list(world.nodes.values()))
            action = rng.choices(["call", "cancel", "fault"], [6, 1, 2])[0]
            if node.life.done() or node.host.state == "draining":
                restart(world, node)
            elif action == "fault" and hasattr(node, "engine"):
                FAULTS[rng.choice(list(FAULTS))](world, node)
            elif action == "cancel" and calls:
                cancel(rng.choice(calls[-4:]))
            else:
                options = {"max_tokens": rng.choice([1, 2, 30]), "stop_after": rng.choice([None, None, 1, 5])}
                shared = [rng.choice([1001, 1002]), *HISTORY * rng.randint(1, 3), rng.randrange(1000, 9000)]
                prompt = rng.choices([[ENDS_AT_ONCE], shared, None], [1, 5, 4])[0]
                calls.append(world.call(prompt, router=rng.choice(world.routers), n=rng.choice([1, 3]), **options))
            await asyncio.sleep(rng.choice([0, 0.0003, 0.002, 0.01, 0.3]))
        await asyncio.sleep(8)
        for node in list(world.nodes.values()):
            if node.life.done() or node.host.state != "ready":
                restart(world, node)
        for call in calls:
            check(await call.ended())
        await world.assert_nothing_is_held(LEASE_SECONDS + 1)

    simulate(scenario, seed, disaggregate=["always", "auto"][seed % 2], max_crashes=5)
