"""`baton bench` against a small OpenAI-compatible server on loopback."""

import argparse
import asyncio
import json
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from baton.bench.client import connect
from baton.bench.load import run_load
from baton.bench.prompts import Prompts
from baton.bench.schedule import poisson_schedule
from baton.bench.workloads import WORKLOADS
from baton.cli import bench

pytestmark = pytest.mark.thorough

KEY = "secret"


class MockServer:
    def __init__(self) -> None:
        self.url = ""
        self.bodies: list[dict[str, Any]] = []
        self.fault: str | None = None
        self.barrier = asyncio.Barrier(1)

    async def models(self, request: web.Request) -> web.Response:
        if request.headers.get("Authorization") != f"Bearer {KEY}":
            raise web.HTTPUnauthorized(text="wrong key")
        return web.json_response({"data": [{"id": "tiny"}]})

    async def complete(self, request: web.Request) -> web.StreamResponse:
        self.bodies.append(body := await request.json())
        await self.barrier.wait()
        if self.fault == "refused":
            raise web.HTTPTooManyRequests(text="busy")
        events = self.events(body)
        tail = {"cut": [], "error": ['{"error": {"message": "engine died"}}'], "garbage": ["{"]}
        events = events[:3] + tail[self.fault] if self.fault in tail else events
        return web.Response(text=": ping\n\n" + "".join(f"data: {event}\n\n" for event in events))

    def events(self, body: dict[str, Any]) -> list[str]:
        tokens, chat = 2 if self.fault == "early" else body["max_tokens"], "messages" in body
        content = {"delta": {"content": " a"}} if chat else {"text": " a"}
        choices: list[dict[str, Any]] = [{"delta": {"role": "assistant", "content": ""}}] if chat else []
        for left in reversed(range(tokens)):
            choices += [content | {"index": n, "finish_reason": None if left else "length"} for n in range(body["n"])]
        usage = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": tokens * body["n"]}}
        return [*(json.dumps({"choices": [choice]}) for choice in choices), json.dumps(usage), "[DONE]"]


@pytest.fixture
async def server() -> AsyncIterator[MockServer]:
    mock, app = MockServer(), web.Application()
    app.router.add_get("/v1/models", mock.models)
    app.router.add_post("/v1/completions", mock.complete)
    app.router.add_post("/v1/chat/completions", mock.complete)
    async with TestServer(app, handler_cancellation=True) as listening:
        mock.url = str(listening.make_url(""))
        yield mock


async def command(server: MockServer, *flags: object) -> int:
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    return await asyncio.to_thread(bench.run, parser.parse_args(["--url", server.url, *map(str, flags)]))


@pytest.mark.parametrize(("workload", "choices"), [("short", 1), ("chat", 1), ("n4", 4)])
async def test_each_choice_has_one_gap_fewer_than_tokens(server: MockServer, workload: str, choices: int) -> None:
    async with connect(server.url, "tiny") as client:
        outcome = await client.send(WORKLOADS[workload](0), Prompts())
    assert (outcome.error, outcome.output_tokens) == (None, 96 * choices)
    assert [len(gaps) for gaps in outcome.gaps_seconds] == [95] * choices


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("refused", "HTTP 429: busy"),
        ("cut", "ended before"),
        ("error", "engine died"),
        ("garbage", "malformed"),
        ("early", "2 of 96 tokens"),
    ],
)
async def test_a_broken_reply_is_a_failure_with_its_cause(server: MockServer, fault: str, cause: str) -> None:
    server.fault = fault
    async with connect(server.url, "tiny") as client:
        outcome = await client.send(WORKLOADS["short"](0), Prompts())
    assert cause in (outcome.error or "")


async def test_a_server_that_never_answers_runs_into_the_deadline(server: MockServer) -> None:
    server.barrier = asyncio.Barrier(2)
    async with connect(server.url, "tiny", timeout_seconds=0.02) as client:
        outcome = await client.send(WORKLOADS["short"](0), Prompts())
    assert (outcome.error, outcome.first_token_seconds) == ("not finished after 0.02 s", None)


async def test_the_loop_is_open_beyond_a_usual_connection_pool(server: MockServer) -> None:
    server.barrier = asyncio.Barrier(101)
    async with connect(server.url, "tiny", timeout_seconds=20) as client:
        run = await run_load(client, poisson_schedule("short", 101, 10_000, 0), skip_idle=True)
    assert [outcome.error for outcome in run.outcomes] == [None] * 101


async def test_idle_hours_are_skipped_but_stay_on_the_schedules_clock(server: MockServer) -> None:
    schedule = poisson_schedule("short", 2, 1e-5, 0)
    async with connect(server.url, "tiny") as client, asyncio.timeout(20):
        run = await run_load(client, schedule, skip_idle=True)
    assert run.outcomes[1].sent_seconds == pytest.approx(schedule.arrivals[1].seconds)
    assert run.outcomes[1].sent_seconds > 3600


async def test_a_later_turn_extends_the_conversation_with_the_real_reply(server: MockServer) -> None:
    prompts = Prompts()
    async with connect(server.url, "tiny") as client:
        for index in (0, 1, 6):
            await client.send(WORKLOADS["chat"](index), prompts)
    first, other_user, second = (body["messages"] for body in server.bodies)
    assert second[:-1] == [*first, {"role": "assistant", "content": " a" * 96}]
    assert [ours == theirs for ours, theirs in zip(first, other_user, strict=True)] == [True, False]


def test_a_reply_that_was_quoted_unfinished_stays_so_in_later_turns() -> None:
    prompts, (first, second, third) = Prompts(), map(WORKLOADS["chat"], (0, 6, 12))
    prompts.body(first)
    prompts.reply_to(first).append("Half")
    history = prompts.body(second)["messages"]
    prompts.reply_to(first).append(" and the rest")
    prompts.reply_to(second).append("Another")

    assert history[2]["content"] == "Half"
    assert prompts.body(third)["messages"][:-1] == [*history, {"role": "assistant", "content": "Another"}]


async def test_the_command_reuses_a_calibration_and_writes_results(server: MockServer, tmp_path: Path) -> None:
    calibration, output = tmp_path / "unloaded.json", tmp_path / "out" / "run.json"
    common = ("--api-key", KEY, "--calibration", calibration, "--requests", 3)
    assert await command(server, *common, "--calibrate-only") == 0
    saved = json.loads(calibration.read_text())
    assert [point["prompt_tokens"] for point in saved["points"]] == [100, 1200]
    for point in saved["points"]:
        point.update(first_token_seconds=100, gap_seconds=100)
    calibration.write_text(json.dumps(saved))

    assert await command(server, *common, "--rates", 500, 900, "--seeds", 0, 1, "--output", output) == 0
    results = json.loads(output.read_text())
    assert results["targets"]["calibration"] == saved
    assert (results["summary"]["goodput"]["held_rate"], len(results["runs"])) == (900, 4)
    assert output.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert len({body["prompt"][:60] for body in server.bodies}) == len(server.bodies)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--api-key", "other"], "HTTP 401: wrong key"),
        (["--model", "tiny"], "warm-up request"),
        (["--trace", "absent.jsonl"], "absent.jsonl: No such file"),
        (["--calibrate-only"], "needs a --calibration"),
    ],
)
async def test_the_command_names_what_stops_it(
    server: MockServer, capsys: pytest.CaptureFixture[str], flags: list[str], cause: str
) -> None:
    server.fault = "refused"
    assert await command(server, *flags) == 1
    assert cause in capsys.readouterr().err
