"""Random events move jobs and attempts along their tables, over every row, and each end frees what was held."""

import asyncio
import contextlib
import itertools
import random
from unittest.mock import Mock, call

import pytest

from baton.common import job_status
from baton.common.errors import RequestError
from baton.common.job_status import JobStatus
from baton.router.fleet.failure import WorkerFailure
from baton.router.fleet.job import GenerateCall, Job
from baton.router.request import attempt
from baton.router.request.attempt import Attempt, AttemptStatus
from baton.v1 import types_pb2 as pb
from baton.worker.jobs import JobTable
from tests.support.world import simulate

JOB = pb.Job(job_id="job", log={"choices": [{"index": 0}, {"index": 1}]})


def moves_of(table):
    return {(old, new) for old, later in table.items() for new in later}


def random_output(rng):
    last = {"token_ids": [7], "finish_reason": "stop", "timings": {}}
    fields = rng.choices([{"token_ids": [7]}, last, {"failure": {"code": pb.FAILURE_CODE_STALLED}}], [4, 4, 1])[0]
    return pb.Output(job_id="job", choice=rng.randrange(2), **fields)


def changes(statuses):
    return {(old, new) for old, new in itertools.pairwise(statuses) if old is not new}


async def test_a_routers_job_ends_once_and_passes_nothing_on_afterwards():
    seen = set()
    for rng in map(random.Random, range(200)):
        generate, on_first_output = GenerateCall(), Mock()
        sink = Mock(side_effect=lambda output, _: bool(output.finish_reason))
        job = Job(JOB, "worker", generate, sink, on_first_output)
        statuses = [job.status]
        for _ in range(8):
            had_ended, passed_on = job.status.is_final, sink.call_count
            if rng.random() < 0.1:
                job.close()
            else:
                job.take(random_output(rng))
            statuses.append(job.status)
            assert not (had_ended and sink.call_count > passed_on)
            assert bool(generate.jobs) != job.status.is_final
            job.wake()
            with pytest.raises(WorkerFailure) if job.status is JobStatus.FAILED else contextlib.nullcontext():
                assert await job.wait_for_wake() != job.status.is_final
        assert on_first_output.call_count == sink.called
        assert len(generate._stops) == (job.status in (JobStatus.FAILED, JobStatus.CANCELLED))
        seen |= changes(statuses)
    assert seen == moves_of(job_status.TRANSITIONS)


def test_a_workers_job_is_counted_once_and_needs_its_pin_only_while_it_starts():
    seen = set()
    for rng in map(random.Random, range(200)):
        metrics = Mock()
        table = JobTable(metrics, Mock())
        job = table.add(JOB, "generation", Mock())
        statuses = [job.status]
        for _ in range(8):
            match rng.choices(["output", "stop a choice", "stop"], [8, 2, 1])[0]:
                case "output":
                    output = random_output(rng)
                    if output.choice in job.open_choices:
                        table.deliver(output)
                case "stop a choice" if not job.is_starting:
                    table.close_choice("job", rng.randrange(2))
                case "stop":
                    table.end("job", JobStatus.CANCELLED)
            statuses.append(job.status)
            assert job.past_start.is_set() != job.is_starting
            assert bool(table.active) != job.status.is_final
        assert metrics.count_job.call_args_list == [call("generation", job.status.value)] * job.status.is_final
        seen |= changes(statuses)
    assert seen == moves_of(job_status.TRANSITIONS)


def test_an_attempt_frees_its_room_and_pins_whichever_status_it_is_closed_in(monkeypatch):
    seen, enter = set(), Attempt.enter
    monkeypatch.setattr(Attempt, "enter", lambda self, new: seen.add((self.status, new)) or enter(self, new))

    async def scenario(world):
        rng, calls = world.rng, []
        await world.start("generation-0", "generation-1", max_streams=2, prefill_token=0.01, step_seconds=0.01)
        for turn in range(60):
            if turn == 30:
                await world.start("context-0", prefill_token=0.01, step_seconds=0.01)
            shared = [1000 + turn // 6] * 40
            calls.append(world.call([*shared, rng.randrange(1000, 9000)], max_tokens=rng.choice([1, 8])))
            leave = RequestError(499, "the client went away")
            asyncio.get_running_loop().call_later(rng.expovariate(20), calls[-1].request.end, leave)
            await asyncio.sleep(rng.choice([0, 0, 0.05]))
        for each in calls:
            await each.ended()
        await world.assert_nothing_is_held(1)

    for seed in range(6):
        simulate(scenario, seed, disaggregate="always")
    assert seen == moves_of(attempt.TRANSITIONS)


def test_a_move_that_a_table_lacks_is_an_error():
    with pytest.raises(RuntimeError, match="cannot become"):
        JobStatus.FINISHED.to(JobStatus.STREAMING)
    with pytest.raises(RuntimeError, match="cannot become"):
        Attempt(Mock(), Mock()).enter(AttemptStatus.GENERATING)
