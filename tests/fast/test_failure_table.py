"""Each row of the table of failures, played through a router and its workers."""

import pytest

from baton.router.fleet.failure import RULES, Against, Next
from baton.v1 import types_pb2 as pb
from tests.support.world import simulate

ROWS = pytest.mark.parametrize("code", RULES, ids=pb.FailureCode.Name)
FLEET = ("generation-0", "generation-1", "generation-2")


def fail_jobs(world, code, times):
    """The next jobs end with this code, on whichever worker. Returns the list of those workers."""
    failed = []
    for node in world.nodes.values():

        def begin(job_id, job, node=node, begin=node.engine._begin):
            if len(failed) == times:
                return begin(job_id, job)
            failed.append(node.name)
            del node.engine.jobs[job_id]
            node.engine._event.outputs.add(job_id=job_id, failure=pb.Failure(code=code, message="as scripted"))
            return None

        node.engine._begin = begin
    return failed


def test_every_code_has_a_row():
    assert set(RULES) == set(pb.FailureCode.values())


@ROWS
def test_what_is_tried_next(code):
    async def scenario(world):
        await world.start(*FLEET)
        failed, call, rule = fail_jobs(world, code, 1), world.call(), RULES[code]
        if rule.next is Next.ERROR:
            assert "as scripted" in await call.fails(rule.status)
            assert not world.router.telemetry.recoveries
            return
        await call.succeeds()
        (recovery,) = world.router.telemetry.recoveries
        assert f"FAILURE_CODE_{recovery['cause'].upper()}" == pb.FailureCode.Name(code)
        assert rule.next is Next.COMPUTE or call.record.generation_workers != failed
        await world.assert_nothing_is_held()

    simulate(scenario)


@ROWS
def test_whom_it_counts_against(code):
    async def scenario(world):
        await world.start(*FLEET)
        failed, rule = fail_jobs(world, code, 12), RULES[code]
        error = (await world.call(digest="same").ended()).request.error
        outcome = len(failed), error and error.status
        is_set_aside = any(not each.load.view.can_transfer for each in world.router.pool.fleet.workers.values())
        assert is_set_aside == (rule.against is Against.PAIR)
        match rule.against:
            case Against.NOBODY:
                assert outcome == ((1, rule.status) if rule.next is Next.ERROR else (12, None))
            case Against.REQUESTS:
                assert outcome == (2, 500)
            case _:
                assert outcome == (9, rule.status)
        if rule.against is Against.WORKER:
            assert set(failed[:3]) == set(FLEET)
        again = (await world.call(digest="same").ended()).request.error
        assert (again is not None and again.status == 500) == (rule.against is Against.REQUESTS)

    simulate(scenario)


def test_a_code_of_a_newer_worker_moves_the_request():
    async def scenario(world):
        await world.start(*FLEET)
        failed = fail_jobs(world, 99, 1)
        assert (await world.call().succeeds()).record.generation_workers != failed

    simulate(scenario)
