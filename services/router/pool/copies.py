"""Copies a pinned prefix into another worker's cache, for a job that comes later."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable

from baton.common.tasks import Tasks, wait_at_most
from baton.router.fleet.connection import Connection
from baton.router.fleet.failure import WorkerFailure
from baton.router.pool.loan import REPORT_SECONDS, pin
from baton.router.pool.reservation import Reservation
from baton.scheduling.holdings import Directory
from baton.v1 import types_pb2 as pb
from baton.v1.generation_pb2 import Start


def bare_log(log: pb.TokenLog) -> pb.TokenLog:
    """With only what the KV of a text prompt depends on."""
    bare = pb.TokenLog(prompt_token_ids=log.prompt_token_ids, max_tokens=1, choices=[pb.Choice()])
    bare.params.sampling.temperature = 0
    if log.params.HasField("cache_salt"):
        bare.params.cache_salt = log.params.cache_salt
    if log.HasField("adapter"):
        bare.adapter.CopyFrom(log.adapter)
    return bare


def new_job(log: pb.TokenLog, router_id: str) -> pb.Job:
    job = pb.Job(job_id=secrets.token_hex(8), router_id=router_id, log=log)
    job.log.request_id = job.job_id
    return job


async def copy_prefix(reader: Connection, pinned: pb.Job, params: pb.DisaggregatedParams) -> pb.Usage:
    job = pb.Job(job_id=secrets.token_hex(8), router_id=pinned.router_id, log=pinned.log, only_reads=True)
    usage = pb.Usage()
    del job.log.prompt_token_ids[params.handle.token_count + 1 :]

    def note(output: pb.Output, tokens: list[int]) -> bool:
        usage.CopyFrom(output.usage)
        return True

    with reader.generate(Start(job=job, disaggregated_params=params), note) as running:
        await running.wait()
    return usage


class AdvanceCopy:
    """Copies each chunk of a prefill while the next is computed, so that its hand-off has only the last to read.

    It is free to fail, since the hand-off reads whatever the generation worker lacks.
    """

    def __init__(self, reservation: Reservation, directory: Directory, on_copy: Callable[[int], None]) -> None:
        self._source, self._reader = reservation.prefiller, reservation.generation
        self._hashes = reservation.hashes
        self._cached = directory.cached
        self._on_copy = on_copy
        self._tasks = Tasks()
        self._between_reads = asyncio.Event()
        self._between_reads.set()

    def start(self, prefill: pb.Job) -> None:
        self._tasks.spawn(self._copy_all(bare_log(prefill.log), prefill.router_id))

    async def finish(self) -> None:
        """Lets a read end, since one that is given up leaves nothing in the cache."""
        if not self._between_reads.is_set():
            await wait_at_most(self._between_reads, self._reader.load.view.gap_target)
        self.close()

    def close(self) -> None:
        self._tasks.cancel()

    async def _copy_all(self, log: pb.TokenLog, router_id: str) -> None:
        view, tokens = self._source.load.view, len(log.prompt_token_ids)
        copied = self._cached.match(self._hashes).blocks(self._reader.load.view.slot) * view.block_size
        with contextlib.suppress(WorkerFailure):
            while (block := copied // view.block_size) < len(self._hashes):
                if view.cost.prefill_seconds(tokens - copied, copied) <= view.prefill_budget():
                    return  # a pin is answered when a step ends, which for the last step is too late
                if not self._cached.holds(view.slot, self._hashes[block]):
                    await asyncio.sleep(REPORT_SECONDS)
                    continue
                job = new_job(log, router_id)
                with self._source.handle(job.job_id):
                    params = await pin(self._source, self._reader, job, view.cost.prefill_seconds(tokens))
                    if params is None or params.handle.token_count <= copied:
                        return
                    await self._read(job, params)
                copied = params.handle.token_count

    async def _read(self, job: pb.Job, params: pb.DisaggregatedParams) -> None:
        self._between_reads.clear()
        try:
            self._on_copy((await copy_prefix(self._reader, job, params)).pulled_tokens)
        finally:
            self._between_reads.set()
