"""Moves real KV between workers, for `baton doctor`."""

import asyncio
import itertools
import secrets
import time
from typing import TYPE_CHECKING, Any

from baton.router.failure import WorkerFailure
from baton.router.link import Link
from baton.router.verify import checked_results, verified_params
from baton.v1 import types_pb2 as pb

if TYPE_CHECKING:
    from baton.router.core import Router

_SECONDS = 60


async def try_transfers(router: "Router") -> list[dict[str, Any]]:
    """Every worker takes part at least once."""
    usable = router.fleet.usable.values()
    contexts = [link for link in usable if link.report.role == "context"]
    generations = [link for link in usable if link.report.role == "generation"]
    pairs = zip(itertools.cycle(contexts), itertools.cycle(generations), strict=False)
    count = max(len(contexts), len(generations))
    return await asyncio.gather(*(_try_pair(router, *pair) for pair in itertools.islice(pairs, count)))


async def _try_pair(router: "Router", context: Link, generation: Link) -> dict[str, Any]:
    result: dict[str, Any] = {"context": context.id, "generation": generation.id, "error": None}
    began = time.monotonic()
    try:
        async with asyncio.timeout(_SECONDS):
            result["transferred_tokens"] = await _transfer(router, context, generation)
    except WorkerFailure as failure:
        result["error"] = str(failure)
    except TimeoutError:
        result["error"] = f"no answer in {_SECONDS} s"
    return result | {"seconds": time.monotonic() - began}


async def _transfer(router: "Router", context: Link, generation: Link) -> int:
    assert router.api
    job = pb.Job(job_id=secrets.token_hex(8), router_id=router.id, log=router.api.probe_log())
    job.log.request_id = job.job_id
    outputs: list[pb.Output] = []

    def keep(output: pb.Output) -> bool:
        outputs.append(output)
        return True

    with context.handle(job.job_id):
        reply = await context.prefill(job)
        (first,) = checked_results(reply, job, context.id)
        params = verified_params(reply, job, context.id, context.report.info, generation.report.info)
        params.worker_address = context.address
        job.log.choices[0].output_token_ids.extend(first.token_ids)
        with generation.generate(job, params, keep) as stream:
            await stream.end()
    return outputs[0].usage.transferred_tokens
