"""Batches at the limits, each from its upload to the download of its results."""

import asyncio
import json
import random
from collections.abc import Iterator
from pathlib import Path

import aiohttp

from baton.router.batches.input_file import MAX_FILE_BYTES, MAX_LINES
from benchmarks.bystanders.cases import BASES

_RUN_SECONDS = 10  # then the batch is cancelled, so that its remaining lines are written too


def _bodies() -> Iterator[dict]:
    rng, words = random.Random(0), (MAX_FILE_BYTES // MAX_LINES - 200) // len(" file")
    documents = ["".join(rng.choices([" file", " test", " runs", " with"], k=words)) for _ in range(500)]
    for number in range(MAX_LINES):
        yield BASES["/v1/messages"] | {"messages": [{"role": "user", "content": f"{rng.choice(documents)} {number}"}]}


def write_inputs(folder: Path) -> None:
    with (folder / "openai").open("w") as lines, (folder / "anthropic").open("w") as requests:
        for number, body in enumerate(_bodies()):
            lines.write(json.dumps({"custom_id": str(number), "body": body}) + "\n")
            requests.write(
                ("," if number else '{"requests":[') + json.dumps({"custom_id": str(number), "params": body})
            )
        requests.write("]}")


async def run_batch(session: aiohttp.ClientSession, url: str, source: Path) -> str:
    async def call(method: str, path: str, **options) -> dict:
        async with session.request(method, url + path, raise_for_status=True, **options) as reply:
            return await reply.json()

    with source.open("rb") as file:
        if source.name == "openai":
            uploaded = await call("POST", "/v1/files", data={"purpose": "batch", "file": file})
            fields = {"input_file_id": uploaded["id"], "endpoint": "/v1/chat/completions", "completion_window": "24h"}
            path = "/v1/batches/" + (await call("POST", "/v1/batches", json=fields))["id"]
        else:
            path = "/v1/messages/batches/" + (await call("POST", "/v1/messages/batches", data=file))["id"]
    await asyncio.sleep(_RUN_SECONDS)
    batch = await call("POST", f"{path}/cancel")
    while not (batch.get("error_file_id") or batch.get("results_url")):
        await asyncio.sleep(0.5)
        batch = await call("GET", path)
    async with session.get(url + (batch.get("results_url") or f"/v1/files/{batch['error_file_id']}/content")) as reply:
        async for _ in reply.content.iter_any():
            pass
        return str(reply.status)
