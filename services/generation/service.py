"""GenerationService: continues token logs, after fetching another worker's pin where there is one."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc

from baton.v1.engine_pb2 import Submit
from baton.v1.generation_pb2 import GenerateRequest, GenerateResponse, Start, Stop
from baton.v1.generation_pb2_grpc import GenerationServiceServicer, add_GenerationServiceServicer_to_server
from baton.v1.types_pb2 import Output
from baton.worker.server import Worker

# A message costs a router as much as ten tokens do, so steps that are quicker than this share one.
_MESSAGE_SECONDS = 0.005
# More outputs than any step has: the router is behind.
_BACKLOG = 2048
_MOST_MERGED = 256


class GenerationService(GenerationServiceServicer):
    name = "baton.v1.GenerationService"

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def add_to(self, server: grpc.aio.Server) -> None:
        add_GenerationServiceServicer_to_server(self, server)

    async def Generate(
        self, request_iterator: AsyncIterator[GenerateRequest], context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[GenerateResponse]:
        call = _Call(self._worker)
        reading = self._worker.tasks.spawn(call.read(request_iterator))
        try:
            while await call.has_outputs.wait():
                call.has_outputs.clear()
                outputs, call.outputs = call.outputs, []
                sent_at = time.monotonic()
                yield GenerateResponse(outputs=outputs if len(outputs) < _BACKLOG else _merged(outputs))
                await asyncio.sleep(sent_at + _MESSAGE_SECONDS - time.monotonic())
        finally:
            reading.cancel()
            call.stop_all()


class _Call:
    """One router's jobs. Outputs pile up only while a write is slow, and no higher than the jobs' budgets."""

    def __init__(self, worker: Worker) -> None:
        self.outputs: list[Output] = []
        self.has_outputs = asyncio.Event()
        self._worker = worker
        self._host = worker.host
        self._job_ids: set[str] = set()

    async def read(self, requests: AsyncIterator[GenerateRequest]) -> None:
        async for request in requests:
            for stop in request.stops:
                self._stop(stop)
            for start in request.starts:
                self._start(start)

    def stop_all(self) -> None:
        for job_id in list(self._job_ids):
            self._stop(Stop(job_id=job_id))

    def _start(self, start: Start) -> None:
        params = start.disaggregated_params if start.HasField("disaggregated_params") else None
        if self._worker.start_job(Submit(job=start.job), params, self._on_output):
            self._job_ids.add(start.job.job_id)

    def _stop(self, stop: Stop) -> None:
        if stop.job_id in self._job_ids:
            self._host.stop(stop)
            self._forget_if_ended(stop.job_id)

    def _on_output(self, output: Output) -> None:
        self.outputs.append(output)
        self.has_outputs.set()
        self._forget_if_ended(output.job_id)

    def _forget_if_ended(self, job_id: str) -> None:
        if job_id not in self._host.jobs.active:
            self._job_ids.discard(job_id)


def _merged(outputs: list[Output]) -> list[Output]:
    """Joins each choice's bare tokens, so that a router that is behind can catch up."""
    merged: list[Output] = []
    bare: dict[tuple[str, int], Output] = {}
    for output in outputs:
        key = output.job_id, output.choice
        earlier = bare.pop(key, None)
        if len(output.ListFields()) > 2 + bool(output.choice) or not output.token_ids:
            merged.append(output)
        elif earlier and len(earlier.token_ids) < _MOST_MERGED:
            earlier.token_ids.extend(output.token_ids)
            bare[key] = earlier
        else:
            merged.append(output)
            bare[key] = output
    return merged
