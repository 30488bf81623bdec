"""The usage ledger agrees with what clients were told, whatever happens on the way."""

import asyncio
import csv
import json
import logging
import signal
from datetime import UTC, date, datetime

import pytest

from baton.cli.main import parse
from baton.common.errors import StartError
from baton.common.logs import _JsonFormatter
from baton.state.store import RedisAway, Store
from baton.state.usage import COUNTS, Entry, UsageLedger
from harness.events import parse_events, token_ids
from harness.redis_server import RedisServer
from harness.scripted import MODEL, ScriptedEngine, expected_tokens
from tests.fast.test_models import EMBEDDER, add_embedder
from tests.support.stack import PROMPT, Stack, completion, until

pytestmark = pytest.mark.thorough

KEYS = "[{name: ann, key: ann}, {name: bob, key: bob}, {name: root, key: root, admin: true}]"
LONG_PROMPT = list(range(1000, 1100))


@pytest.fixture
def redis():
    with RedisServer("appendonly yes", "hz 100") as server:
        yield server


@pytest.fixture
async def teams(stack, tmp_path):
    (tmp_path / "keys.yaml").write_text(KEYS)
    await stack.add_worker("generation")
    return await stack.add_router(keys=str(tmp_path / "keys.yaml"))


@pytest.fixture
def logged(caplog):
    """Sums the fields of the JSON log."""
    caplog.set_level(logging.INFO, "baton")

    def totals():
        lines = [json.loads(_JsonFormatter("router").format(record)) for record in caplog.records]
        return [sum(line.get(name, 0) for line in lines) for name in COUNTS]

    return totals


def key(name):
    return {"Authorization": f"Bearer {name}"}


async def rows(front, path="/admin/usage", as_team="root", **query):
    return (await front.http.get(path, params=query, headers=key(as_team))).raise_for_status().json()["data"]


async def totals(front):
    found = await rows(front, group_by="")
    return [sum(row[name] for row in found) for name in COUNTS]


def entry(*counts, day="2026-01-02", team="ann"):
    return Entry(day, f"caller of {team}", team, "model", "v1", "default", *counts)


async def test_each_team_has_the_sums_of_its_replies_and_sees_only_those(teams, logged):
    bodies = [
        completion(5, prompt=LONG_PROMPT),
        completion(7, prompt=LONG_PROMPT, n=3),
        completion(2, prompt=[PROMPT, [2000]]),
    ]
    told = [
        (await teams.http.post("/v1/completions", json=each, headers=key("ann"))).json()["usage"] for each in bodies
    ]
    await teams.http.post("/v1/completions", json=completion(4, service_tier="flex"), headers=key("bob"))
    for path, body in (("/v1/completions", completion(-1)), ("/tokenize", {"prompt": "Hello"})):
        await teams.http.post(path, json=body, headers=key("bob"))

    ann, bob = await rows(teams)
    assert ann.pop("model_version") == bob.pop("model_version") == teams.router.pool.version != ""
    row = {"day": datetime.now(UTC).date().isoformat(), "model": MODEL}
    assert ann == row | {
        "team": "ann",
        "service_tier": "default",
        "requests": 3,
        "input_tokens": sum(each["prompt_tokens"] for each in told),
        "cached_tokens": told[1]["prompt_tokens_details"]["cached_tokens"],
        "output_tokens": sum(each["completion_tokens"] for each in told),
    }
    assert ann["cached_tokens"]
    assert bob == row | {"team": "bob", "service_tier": "flex"} | dict(zip(COUNTS, (1, 3, 0, 4), strict=True))
    assert logged() == await totals(teams)

    assert [each["team"] for each in await rows(teams, "/v1/usage", "bob")] == ["bob"]
    assert await rows(teams, "/v1/usage", "bob", team="ann") == await rows(teams, "/v1/usage", "root") == []
    assert (await teams.http.get("/admin/usage", headers=key("bob"))).status_code == 403


@pytest.mark.parametrize("stream", [False, True])
async def test_tokens_after_a_stop_string_are_not_counted(stack, monkeypatch, stream):
    step = ScriptedEngine._step

    def step_with_guessed_tokens(engine, job_id, job):
        step(engine, job_id, job)
        engine._event.outputs[-1].token_ids.extend([1234] * 3)

    monkeypatch.setattr(ScriptedEngine, "_step", step_with_guessed_tokens)
    front = await stack.start()
    stop = await front.http.post("/detokenize", json={"tokens": expected_tokens(PROMPT, 3)[2:]})
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = await front.http.post("/v1/completions", json=completion(stop=[stop.json()["prompt"]], **options))
    told = parse_events(reply.text)[-2].data if stream else reply.json()
    assert told["usage"]["completion_tokens"] == (await totals(front))[3] == 9


async def test_an_embedding_counts_its_inputs_under_its_own_model(stack):
    await add_embedder(stack)
    front = await stack.start()
    await until(lambda: sum(bool(pool.api) for pool in front.router.pools.offered) == 2)
    reply = await front.http.post("/v1/embeddings", json={"model": EMBEDDER, "input": ["one", "two words"]})
    counts = 1, reply.json()["usage"]["prompt_tokens"], 0, 0
    assert await rows(front, group_by="model") == [{"model": EMBEDDER} | dict(zip(COUNTS, counts, strict=True))]


async def test_a_request_that_outlives_its_workers_counts_once(stack, logged):
    front = await stack.start(disaggregate="always")
    await stack.add_worker("generation")
    async with front.stream(completion(200, prompt=LONG_PROMPT)) as (reply, events):
        seen = [await anext(events) for _ in range(20)]
        next(each.engine for each in stack.workers if each.engine.jobs).crash()
        seen += [event async for event in events]
    assert len(token_ids(seen)) == 200
    record = (await front.http.get(f"/v1/requests/{reply.headers['X-Request-Id']}")).json()
    assert len(record["generation_workers"]) == 2
    assert await totals(front) == logged() == [1, 100, 0, 200]


async def test_a_running_request_is_counted_as_it_goes_and_a_cancel_ends_that(stack, logged):
    front = await stack.start()
    other = await stack.add_router()
    async with front.stream(completion(100_000)) as (reply, events):
        async with asyncio.timeout(10):
            while not (await totals(other))[0]:
                await anext(events)
        await front.http.post(f"/v1/requests/{reply.headers['X-Request-Id']}/cancel")
    record = (await front.http.get(f"/v1/requests/{reply.headers['X-Request-Id']}")).json()
    assert await totals(front) == logged() == [1, 3, 0, record["output_tokens"]]


async def test_a_request_without_output_counts_nothing(stack):
    front = await stack.start()
    for each in stack.workers:
        each.engine.script.ignored_prompts = (PROMPT[0],)
    async with front.stream(completion()) as (reply, _):
        await front.http.post(f"/v1/requests/{reply.headers['X-Request-Id']}/cancel")
    assert await rows(front) == []


async def test_a_resumed_and_replayed_request_counts_once_even_if_its_first_router_is_killed(stack, logged):
    front, body = await stack.start(), completion(150, prompt=[PROMPT, [2000]], n=2)
    other = await stack.add_router()
    front.router.ledger.add = lambda entry: None  # all that a router keeps in memory may be lost
    async with front.stream(body, Idempotency_Key="key") as (_, events):
        seen = [await anext(events) for _ in range(30)]
        for last_event_id in (seen[-1].id, "0"):
            async with other.stream(body, Idempotency_Key="key", Last_Event_ID=last_event_id) as (_, rest):
                assert [event async for event in rest]
    assert await totals(other) == logged() == [1, 4, 0, 600]


async def test_usage_waits_for_a_redis_that_is_away_and_outlives_its_kill(redis, stack):
    front = await stack.start()
    await front.http.post("/v1/completions", json=completion(1))
    assert await totals(front) == [1, 3, 0, 1]
    redis.kill()
    for _ in range(2):
        await front.http.post("/v1/completions", json=completion(2))
        assert (await front.http.get("/admin/usage")).status_code == 503
    redis.start()
    assert await totals(front) == [3, 9, 0, 5]


async def test_a_router_that_stops_has_written_everything(stack):
    front = await stack.start()
    other = await stack.add_router()
    front.router.ledger._dirty = asyncio.Event()  # so that nothing but the stop flushes
    await front.http.post("/v1/completions", json=completion(4))
    front.stop.set()
    await front.life
    assert await totals(other) == [1, 3, 0, 4]


async def test_a_write_whose_answer_was_lost_is_not_added_twice(redis, monkeypatch, caplog):
    monkeypatch.setattr("baton.state.store._CALL_SECONDS", 0.2)
    store = Store(redis.url, "lost")
    ledger, day = UsageLedger(store), date(2026, 1, 2)
    ledger.add(entry(1, 10**15, 0, 1))
    await ledger.flush()
    redis.process.send_signal(signal.SIGSTOP)
    ledger.add(entry(1, 1, 0, 1))
    with pytest.raises(RedisAway):
        await ledger.flush()
    ledger.add(entry(1, 2, 0, 1))
    await ledger.close()
    assert caplog.text.count("Redis has not confirmed this usage") == 2
    redis.process.send_signal(signal.SIGCONT)
    assert await ledger.read(day, None) == [entry(2, 10**15 + 1, 0, 2)]
    await ledger.flush()
    assert await ledger.read(day, None) == [entry(3, 10**15 + 3, 0, 3)]
    await store.close()


async def test_without_redis_the_routes_say_so():
    async with Stack(None) as stack:
        worker = await stack.add_worker("generation")
        front = await stack.add_router(workers=(f"127.0.0.1:{worker.worker.settings.port}",))
        assert (await front.http.post("/v1/completions", json=completion())).status_code == 200
        reply = await front.http.get("/v1/usage")
    assert (reply.status_code, reply.json()["error"]["message"]) == (503, "this needs Redis, which is not configured")


async def test_days_filters_groups_and_bad_queries(teams):
    days = "2025-12-31", "2026-01-01", "2026-01-02"
    await teams.router.ledger.add_once("test", 0, [entry(1, 2, 3, 4, day=day, team=t) for day in days for t in "ab"])
    assert [each["day"] for each in await rows(teams, end="2026-01-30", team="a")] == list(days[1:])
    assert await rows(teams, start=days[0], end=days[1], model="model", group_by="team") == [
        {"team": team} | dict(zip(COUNTS, (2, 4, 6, 8), strict=True)) for team in "ab"
    ]
    assert await rows(teams, end=days[2], model="other") == await rows(teams, end="0001-01-01") == []
    for query, cause in {
        "end=1/2/26": "the end must be a day as YYYY-MM-DD",
        "start=2026-02-30": "start",
        "start=2026-01-02&end=2026-01-01": "is after the end",
        "start=2020-01-01": "more than 366 days",
        "group_by=caller": "choose from day, team",
        "from=2026-01-01": "unknown field `from`",
    }.items():
        reply = await teams.http.get(f"/admin/usage?{query}", headers=key("root"))
        assert (reply.status_code, cause in reply.json()["error"]["message"]) == (400, True), reply.text


async def baton_usage(front, capsys, *flags, as_team="root"):
    args = parse(["usage", f"--url={front.router.url}", f"--api-key={as_team}", *flags])
    await asyncio.to_thread(args.run, args)
    return capsys.readouterr().out


async def test_names_stay_text_in_a_spreadsheet_and_a_terminal(teams, capsys):
    formulas = ["=1+1", " @SUM(A1)", "+x", "-x", "\uff1d1", "#N/A", "'x"]
    values = ["007", "1e5", "12e345", "1,5", "2026-01", "3/4", "10%", "$5", "TRUE", "mar-1", "1-Dec"]
    plain = ['a,"b"', "[bold]x[/]", ":smile:", "01-ai/Yi", "3fa9c2", "marketing", "équipe", "x" * 128]
    cells = {name: f"'{name}" for name in formulas + values} | {name: name for name in plain}
    cells |= {"a\x1b[2J\n\u202eb": r"a\x1b[2J\n\u202eb", "\t=1": r"\t=1"}
    await teams.router.ledger.add_once("test", 0, [entry(1, 1234567, 0, 4, team=name) for name in cells])

    table = list(csv.DictReader((await baton_usage(teams, capsys, "--end=2026-01-02", "--csv")).splitlines()))
    assert [row["team"] for row in table] == [cells[name] for name in sorted(cells)]
    assert list(table[0].values())[2:] == ["model", "v1", "default", "1", "1234567", "0", "4"]
    assert table[0]["day"] == "2026-01-02"

    text = await baton_usage(teams, capsys, "--end=2026-01-02", "--group-by", "team")
    assert all(name in text for name in plain) and r"a\x1b[2J\n\u202eb" in text
    assert text.split()[-5:] == ["Total", str(len(cells)), f"{1234567 * len(cells):,}", "0", str(4 * len(cells))]


async def test_the_command_shows_a_team_its_own_usage(teams, capsys):
    assert (await baton_usage(teams, capsys)).startswith("There is no usage from")
    for team in ("ann", "bob"):
        await teams.http.post("/v1/completions", json=completion(), headers=key(team))
    shown = json.loads(await baton_usage(teams, capsys, "--json", as_team="bob"))
    assert [row["team"] for row in shown["data"]] == ["bob"]
    with pytest.raises(StartError, match="answered 401"):
        await baton_usage(teams, capsys, as_team="nobody")
