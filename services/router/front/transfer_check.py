"""Moves real KV between workers, for `baton doctor`."""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections.abc import Iterator
from typing import Any

from baton.common.tasks import wait_until
from baton.router.core import Router
from baton.router.fleet.connection import Connection
from baton.router.fleet.failure import WorkerFailure
from baton.router.fleet.pin import Pin
from baton.router.fleet.verify import checked_results
from baton.router.pool.pool import Pool
from baton.v1 import types_pb2 as pb
from baton.v1.generation_pb2 import Start

_SECONDS = 60
_PREFILL_SECONDS = 1.0  # sizes the prompt: enough KV for a bandwidth, and little harm to a busy fleet


async def try_transfers(router: Router) -> list[dict[str, Any]]:
    """Tries hand-offs between pairs of workers, so that every worker takes part at least once."""
    tries = [_try_pair(router, pool, *pair) for pool in router.pools for pair in _pairs(pool)]
    return await asyncio.gather(*tries)


def _pairs(pool: Pool) -> Iterator[tuple[Connection, Connection]]:
    usable = [worker for worker in pool.fleet.usable.values() if not worker.report.info.pooling_tasks]
    contexts = [worker for worker in usable if worker.report.role == "context"]
    generations = [worker for worker in usable if worker.report.role == "generation"]
    pairs = zip(itertools.cycle(contexts), itertools.cycle(generations), strict=False)
    return itertools.islice(pairs, max(len(contexts), len(generations)))


async def _try_pair(router: Router, pool: Pool, context: Connection, generation: Connection) -> dict[str, Any]:
    result: dict[str, Any] = {"context": context.id, "generation": generation.id, "error": None}
    if why := context.report.info.no_transfers or generation.report.info.no_transfers:
        return result | {"error": why, "seconds": 0.0}
    began = time.monotonic()
    try:
        async with asyncio.timeout(_SECONDS):
            result |= await _measure(router, pool, context, generation)
    except WorkerFailure as failure:
        result["error"] = str(failure)
    except TimeoutError:
        result["error"] = f"no answer in {_SECONDS} s"
    return result | {"seconds": time.monotonic() - began}


async def _measure(router: Router, pool: Pool, context: Connection, generation: Connection) -> dict[str, Any]:
    holder, reader, view = context.report.info, generation.report.info, context.load.view
    room = min(holder.fingerprint.max_model_len - 2, holder.kv_total_tokens // 4, reader.kv_total_tokens // 4)
    usage = await _transfer(router, pool, context, generation, min(view.cost.chunk_tokens(_PREFILL_SECONDS, 0), room))
    is_local = holder.machine == reader.machine

    def transport() -> str:
        stats = generation.report.stats
        return (is_local and stats.kv_transport_within) or stats.kv_transport_between

    await wait_until(lambda: bool(transport()), 2)  # it comes with the worker's next report
    moved_bytes = generation.load.view.cache.room(usage.transferred_tokens) * reader.kv_bytes_per_token
    return {
        "transferred_tokens": usage.transferred_tokens,
        "bytes_per_second": moved_bytes / usage.transfer_seconds if usage.transfer_seconds else None,
        "transport": transport() or None,
        "device": reader.device,
        "same_machine": is_local,
    }


async def _transfer(
    router: Router, pool: Pool, context: Connection, generation: Connection, prompt_tokens: int
) -> pb.Usage:
    assert pool.api
    job = pb.Job(job_id=secrets.token_hex(8), router_id=router.id, log=pool.api.probe_log(prompt_tokens))
    job.log.request_id = job.job_id
    outputs: list[pb.Output] = []

    def keep(output: pb.Output, tokens: list[int]) -> bool:
        outputs.append(output)
        return True

    with contextlib.closing(Pin(context, generation, job.job_id)) as pin:
        reply = await context.prefill(job, None)
        (first,) = checked_results(reply, job, context.id)
        pin.verify(reply, job)
        job.log.choices[0].output_token_ids.extend(first.token_ids)
        with contextlib.closing(generation.generate(Start(job=job, disaggregated_params=pin.params), keep)) as decoding:
            while await decoding.wait_for_wake():
                pass  # ignores requests to move this short job
    return outputs[0].usage
