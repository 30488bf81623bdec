"""Batches through the two SDKs, which here refuse any reply that does not fit their types."""

import asyncio
import json

import anthropic
import openai

from harness.scripted import MODEL

ENDED = ("completed", "failed", "expired", "cancelled")
_STRICT = {"max_retries": 0, "_strict_response_validation": True}


def openai_of(url, key="none"):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, **_STRICT)


def anthropic_of(url, key="none"):
    return anthropic.AsyncAnthropic(base_url=url, api_key=key, **_STRICT)


def line(custom_id, url="/v1/completions", **body):
    body = body or {"prompt": [1500, 1600, 1700], "max_tokens": 4}
    return {"custom_id": str(custom_id), "method": "POST", "url": url, "body": {"model": MODEL} | body}


def jsonl(lines):
    return b"".join(json.dumps(each).encode() + b"\n" for each in lines)


async def submit(client, lines, endpoint="/v1/completions", **fields):
    content = lines if isinstance(lines, bytes) else jsonl(lines)
    file = await client.files.create(file=("input.jsonl", content), purpose="batch")
    return await client.batches.create(
        input_file_id=file.id, endpoint=endpoint, **{"completion_window": "24h"} | fields
    )


async def batch_when(client, batch, condition=lambda batch: batch.status in ENDED, seconds=30):
    async with asyncio.timeout(seconds):
        while not condition(batch := await client.batches.retrieve(batch.id)):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    return batch


async def results_of(client, batch):
    """Returns the outputs and the errors by their custom_id, once it has checked that each line is in one, once."""
    files = [
        [json.loads(each) for each in (await client.files.content(id)).content.splitlines()] if id else []
        for id in (batch.output_file_id, batch.error_file_id)
    ]
    counts = batch.request_counts
    assert [*map(len, files)] == [counts.completed, counts.failed]
    assert len({each["id"] for file in files for each in file}) == counts.total == counts.completed + counts.failed
    return [{each["custom_id"]: each for each in file} for file in files]


async def run_batch(client, lines, endpoint="/v1/completions", **fields):
    batch = await batch_when(client, await submit(client, lines, endpoint, **fields))
    return batch, *await results_of(client, batch)


async def message_results(client, batch, seconds=30):
    async with asyncio.timeout(seconds):
        while (await client.messages.batches.retrieve(batch.id)).processing_status != "ended":  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    return {each.custom_id: each.result async for each in await client.messages.batches.results(batch.id)}
