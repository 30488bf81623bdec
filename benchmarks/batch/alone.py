"""A batch with nothing beside it. No time includes a system's start."""

import asyncio
import contextlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from baton.bench.errors import BenchError
from benchmarks.batch import batch_api
from benchmarks.batch.workload import batch_file
from benchmarks.goodput.processes import START_SECONDS, Server
from benchmarks.goodput.settings import Settings
from benchmarks.goodput.setup import Setup
from benchmarks.goodput.systems import Launcher

T = TypeVar("T")

_RUN_BATCH = ("vllm.entrypoints.launchers.run_batch",)  # what `vllm run-batch` calls
_POLL_SECONDS = 0.05


class Finished(NamedTuple):
    seconds: float
    tokens: int  # of prompts and outputs
    computed_prompt_tokens: int


def on_baton(url: str, bodies: list[dict]) -> Finished:
    """From the start of the upload to the end of the download."""

    async def run() -> Finished:
        async with batch_api.open_sdk(url) as sdk:
            began = time.monotonic()
            batch = await batch_api.wait_for(sdk, await batch_api.submit(sdk, bodies), "completed")
            output = await sdk.files.content(batch.output_file_id)
            return _checked(output.content, bodies, time.monotonic() - began)

    return asyncio.run(run())


def on_run_batch(setup: Setup, bodies: list[dict]) -> Finished:
    """Its input is a named pipe, which it opens once its engine is ready. The time runs from then to its output."""
    with contextlib.ExitStack() as stack:
        launcher = Launcher(setup, "run-batch", Settings(in_process=True), stack)
        folder = Path(launcher.new_folder())
        source, output = folder / "input.jsonl", folder / "output.jsonl"
        os.mkfifo(source)
        server = launcher.vllm("all", setup.cores, ["-i", str(source), "-o", str(output)], program=_RUN_BATCH)

        def open_source() -> int | None:
            with contextlib.suppress(OSError):  # as long as it has no reader
                return os.open(source, os.O_WRONLY | os.O_NONBLOCK)

        def whole_output() -> bytes | None:
            content = output.read_bytes() if output.exists() else b""
            return content if content.count(b"\n") == len(bodies) else None

        with open(_wait_for(open_source, server, START_SECONDS), "wb") as pipe:
            os.set_blocking(pipe.fileno(), True)
            began = time.monotonic()
            pipe.write(batch_file(bodies))
        content = _wait_for(whole_output, server, batch_api.BATCH_SECONDS)
        return _checked(content, bodies, time.monotonic() - began)


def _wait_for(attempt: Callable[[], T | None], server: Server, seconds: float) -> T:
    deadline = time.monotonic() + seconds
    while True:
        is_last_try = server.process.poll() is not None or time.monotonic() > deadline
        if (result := attempt()) is not None:
            return result
        if is_last_try:
            raise BenchError(f"`vllm run-batch` has failed or hung; see {server.log}")
        time.sleep(_POLL_SECONDS)


def _checked(output: bytes, bodies: list[dict], seconds: float) -> Finished:
    """Every line must have been answered in full."""
    lines = [json.loads(line) for line in output.splitlines()]
    if failed := [line["error"] for line in lines if line["error"]]:
        raise BenchError(f"{len(failed)} lines have failed, the first with {failed[0]}")
    usages = [line["response"]["body"]["usage"] for line in sorted(lines, key=lambda line: int(line["custom_id"]))]
    if [usage["completion_tokens"] for usage in usages] != [body["max_tokens"] for body in bodies]:
        raise BenchError("the output lacks some lines or tokens")
    cached = sum((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0 for usage in usages)
    prompt_tokens = sum(usage["prompt_tokens"] for usage in usages)
    return Finished(seconds, sum(usage["total_tokens"] for usage in usages), prompt_tokens - cached)
