"""Has idle workers compute ranges of a prompt beside the worker that will decode it."""

import contextlib

from baton.router.fleet.failure import WorkerFailure
from baton.router.pool.reservation import Reservation
from baton.v1 import types_pb2 as pb
from baton.v1.generation_pb2 import Start


def enlist_helpers(reservation: Reservation, job: pb.Job) -> None:
    """Nothing waits for a helper: without one, the job's own engine goes on alone. They stop with the prefill."""
    members = [*reservation.helpers, reservation.generation]
    job.split.id, job.split.rank = job.job_id, len(reservation.helpers)
    job.split.cuts.extend(reservation.plan.rounds.cuts)
    job.split.kv_endpoints.extend(member.report.info.kv_endpoint for member in members)
    for rank, helper in enumerate(reservation.helpers):
        own = pb.Job()
        own.CopyFrom(job)
        own.job_id, own.split.rank = f"{job.job_id}-{rank}", rank
        own.load.CopyFrom(reservation.helper_load)
        own.log.params.ClearField("grammar")
        del own.log.choices[1:]
        with contextlib.suppress(WorkerFailure):
            running = helper.generate(Start(job=own), lambda *_: True, on_leave=lambda job, _: job.close())
            reservation.for_prefill.enter_context(running)
