"""Runs a batch on Baton, through OpenAI's SDK."""

import asyncio

import httpx
from openai import AsyncOpenAI
from openai.types import Batch

from baton.bench.errors import BenchError
from benchmarks.batch.workload import batch_file, endpoint_of

BATCH_SECONDS = 3600
_POLL_SECONDS = 0.2
_ENDED = ("completed", "failed", "expired", "cancelled")


def open_sdk(url: str) -> AsyncOpenAI:
    return AsyncOpenAI(base_url=f"{url}/v1", api_key="none", http_client=httpx.AsyncClient(trust_env=False))


async def submit(sdk: AsyncOpenAI, bodies: list[dict]) -> Batch:
    file = await sdk.files.create(file=("batch.jsonl", batch_file(bodies)), purpose="batch")
    return await sdk.batches.create(input_file_id=file.id, endpoint=endpoint_of(bodies[0]), completion_window="24h")


async def wait_for(sdk: AsyncOpenAI, batch: Batch, status: str) -> Batch:
    async with asyncio.timeout(BATCH_SECONDS):
        while (batch := await sdk.batches.retrieve(batch.id)).status not in _ENDED:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
    if batch.status != status or (batch.request_counts.failed and status == "completed"):
        raise BenchError(f"the batch is {batch.status}, with {batch.request_counts} and the errors {batch.errors}")
    return batch
