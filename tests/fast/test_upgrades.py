"""A fleet whose workers differ, as during a rolling upgrade."""

import pytest

from baton.v1.types_pb2 import Fingerprint
from harness.scripted import FINGERPRINT
from tests.support.world import simulate

pytestmark = pytest.mark.thorough


def differing(**fields):
    other = Fingerprint()
    other.CopyFrom(FINGERPRINT)
    other.MergeFrom(Fingerprint(**fields))
    return other


@pytest.mark.parametrize(
    ("script", "why"),
    [
        ({"fingerprint": differing(dtype="float16")}, "dtype is 'float16', not ''"),
        ({"fingerprint": differing(kv_dtype="fp8")}, "kv_dtype is 'fp8', not ''"),
        ({"fingerprint": differing(settings={"--hf-overrides": '{"a": 1}'})}, '--hf-overrides is {"a": 1}, not unset'),
        ({"log_version": 0}, "release of Baton is older than this router's"),
    ],
)
def test_a_worker_that_may_not_continue_the_logs_is_refused_by_the_field(script, why):
    async def scenario(world):
        await world.start("context-0")
        (generation,) = await world.start("generation-0", **script)
        assert list(world.router.pool.fleet.refusals.values()) == [why]
        await world.call().succeeds()
        assert not generation.engine.submitted

    simulate(scenario, disaggregate="always")


@pytest.mark.parametrize(
    "fields",
    [
        {"engine_version": "0.36.0"},
        {"block_size": 32},
        {"attention_backend": "FLASHINFER"},
        {"speculator": "eagle3 some/model"},
        {"hybrid_manager": True},
        {"connector_hash": "other"},
        {"kv_settings": "other"},
    ],
)
def test_streams_move_to_workers_that_cannot_read_their_kv_and_handles_never_do(fields):
    async def scenario(world):
        _, old = await world.start("context-old", "generation-old")
        call = world.call(max_tokens=3000)
        await world.until(lambda: len(call.tokens[0]) > 5)
        await world.start("generation-new", fingerprint=differing(**fields))
        old.host.drain()
        assert (await call.succeeds()).record.generation_workers == ["generation-old", "generation-new"]
        assert (await world.call().succeeds()).record.placement == "local"

        await world.start("context-new", fingerprint=differing(**fields))
        records = [(await world.call().succeeds()).record for _ in range(8)]
        assert {(each.context_worker, each.transferred_tokens) for each in records} == {("context-new", 20)}
        assert [each["cause"] for each in world.router.telemetry.recoveries] == ["drained"]

    simulate(scenario, disaggregate="always")
