"""A batch through failures, under its window and its team's limits."""

import asyncio
import itertools
import time

import pytest

from baton.router.batches import catalog, claims, holder, run, sender
from baton.router.batches.storage import FORMAT, Storage, StorageFailed
from baton.router.front.http import auth
from harness.scripted import Script, expected_tokens
from tests.fast.test_models import EMBEDDER, add_embedder, add_small
from tests.support.batches import batch_when, line, openai_of, results_of, run_batch, submit
from tests.support.stack import completion, until

pytestmark = pytest.mark.thorough

STUCK = 777  # a scripted engine that ignores this prompt never answers it


@pytest.fixture(autouse=True)
def quick_leases(monkeypatch):
    for module, name, seconds in (
        (claims, "LEASE_SECONDS", 0.25),
        (claims, "SCAN_SECONDS", 0.03),
        (holder, "RENEW_SECONDS", 0.05),
        (run, "RENEW_SECONDS", 0.05),
        (sender, "RENEW_SECONDS", 0.05),
        (sender, "STORE_SECONDS", 0.05),
    ):
        monkeypatch.setattr(module, name, seconds)


def numbered(count, tokens=lambda number: 3):
    return [line(n, prompt=[2000 + n], max_tokens=tokens(n), return_token_ids=True) for n in range(count)]


def assert_answered(outputs, lines):
    assert {name: each["response"]["body"]["choices"][0]["token_ids"] for name, each in outputs.items()} == {
        each["custom_id"]: expected_tokens(each["body"]["prompt"], each["body"]["max_tokens"]) for each in lines
    }


async def counted_requests(front):
    return sum(row["requests"] for row in (await front.http.get("/v1/usage")).json()["data"])


def leftovers(folder):
    return [path for name in ("leases", "drafts") for path in (folder / FORMAT).glob(f"*/{name}/*")]


class Freezer:
    """Stops the router that claims a batch just before one of its writes."""

    def __init__(self, monkeypatch):
        self.arm(-1)
        for name in ("_write", "delete", "delete_folder"):
            monkeypatch.setattr(Storage, name, self._wrapped(getattr(Storage, name)))

    def arm(self, moments):
        self.victim, self.moments, self.is_frozen, self.thawed = None, moments, False, asyncio.Event()

    def _wrapped(self, write):
        async def wrapped(storage, path, *arguments, **options):
            await self._moment(storage, path)
            await write(storage, path, *arguments, **options)
            if path.endswith("/log/1"):
                self.victim = storage

        return wrapped

    async def _moment(self, storage, path):
        if storage is self.victim:
            if not path.startswith("leases/"):
                self.is_frozen |= self.moments == 0
                self.moments -= 1
            if self.is_frozen:
                await self.thawed.wait()


async def test_each_line_is_answered_and_counted_once_wherever_its_router_stops(stack, tmp_path, monkeypatch):
    """A router that freezes and later goes on does all that a dead one does, and then tries to write again."""
    fronts = [await stack.start(file_store=str(tmp_path)), await stack.add_router(file_store=str(tmp_path))]
    client, freezer = openai_of(fronts[0].router.url), Freezer(monkeypatch)
    good = numbered(4, lambda number: 1 + 10 * number)
    file = await client.files.retrieve((await run_batch(client, [*good, line("bad", "/other")]))[0].input_file_id)
    for moment in itertools.count():
        await until(lambda: not leftovers(tmp_path))
        freezer.arm(moment)
        batch = await client.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")
        batch = await batch_when(client, batch)
        await until(lambda: not leftovers(tmp_path))
        freezer.thawed.set()
        await until(lambda: not any(front.router.batches.claims._runs for front in fronts))
        assert await client.batches.retrieve(batch.id) == batch
        outputs, errors = await results_of(client, batch)
        assert_answered(outputs, good)
        assert (batch.status, list(errors), await counted_requests(fronts[0])) == (
            "completed",
            ["bad"],
            4 * (moment + 2),
        )
        assert len((await client.files.list()).data) == 1 + 2 * (moment + 2)
        if not freezer.is_frozen:
            break
    assert moment > 10


async def test_a_router_that_drains_hands_its_batch_over_at_once(stack, tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "LEASE_SECONDS", 3600)
    script = Script(ignored_prompts=(2003,))
    await stack.add_worker("generation", script)
    first = await stack.add_router(file_store=str(tmp_path))
    batch = await submit(client := openai_of(first.router.url), lines := numbered(4))
    await batch_when(client, batch, lambda batch: batch.request_counts.completed == 3)
    client = openai_of((await stack.add_router(file_store=str(tmp_path))).router.url)
    first.stop.set()
    await first.life
    script.ignored_prompts = ()
    assert_answered((await results_of(client, await batch_when(client, batch)))[0], lines)
    assert stack.workers[0].engine.submitted == 5
    assert not first.router.metrics.registry.get_sample_value(
        "baton_requests_total", {"outcome": "failed", "phase": "prefilling"}
    )


DAMAGES = {
    "garbled": lambda content: b"\xff{" + content,
    "emptied": lambda content: b"",
    "cut short": lambda content: content[:-20],
}


async def half_done(stack, folder, script):
    """Returns a router, and a batch of four lines of which the last waits for `script`."""
    await stack.add_worker("generation", script)
    front = await stack.add_router(file_store=str(folder))
    batch = await submit(client := openai_of(front.router.url), numbered(4))
    return front, await batch_when(client, batch, lambda batch: batch.request_counts.completed == 3)


def damage(folder, pattern, change, holding=b""):
    paths = [path for path in (folder / FORMAT).glob(f"*/{pattern}") if holding in path.read_bytes()]
    assert paths
    for path in paths:
        path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    ("pattern", "holding", "how"),
    [
        *(("leases/*", b"", how) for how in ("garbled", "emptied")),
        *(("work/*/log/*", b'"custom_id":"1"', how) for how in DAMAGES),
        ("work/*/log/*", b'"claim":""', "garbled"),  # the first entry and the last
        ("callers/*/records/*", b"", "garbled"),
    ],
)
async def test_a_batch_with_a_damaged_file_still_answers_each_line_once(stack, tmp_path, pattern, holding, how):
    first, batch = await half_done(stack, tmp_path, script := Script(ignored_prompts=(2003,)))
    first.stop.set()
    await first.life
    damage(tmp_path, pattern, DAMAGES[how], holding)
    script.ignored_prompts = ()
    front = await stack.add_router(file_store=str(tmp_path))
    await front.router.batches.sweep()
    await (client := openai_of(front.router.url)).batches.list()
    await until(lambda: not leftovers(tmp_path))
    assert_answered((await results_of(client, await client.batches.retrieve(batch.id)))[0], numbered(4))


async def test_answers_that_are_damaged_while_their_batch_runs_are_computed_again(stack, tmp_path):
    front, batch = await half_done(stack, tmp_path, script := Script(ignored_prompts=(2003,)))
    damage(tmp_path, "work/*/log/*", DAMAGES["cut short"], b'"custom_id":"1"')
    script.ignored_prompts = ()
    stack.workers[0].engine._has_commands.set()
    client = openai_of(front.router.url)
    assert_answered((await results_of(client, await batch_when(client, batch)))[0], numbered(4))
    assert stack.workers[0].engine.submitted > 4


@pytest.mark.parametrize(
    ("change", "code"),
    [(DAMAGES["cut short"], "input_damaged"), (lambda content: bytes(len(content)), "invalid_json_line")],
)
async def test_a_batch_whose_input_is_damaged_fails_with_the_answers_that_it_has(stack, tmp_path, change, code):
    first, batch = await half_done(stack, tmp_path, Script(ignored_prompts=(2003,)))
    first.stop.set()
    await first.life
    damage(tmp_path, "work/*/input", change)
    client = openai_of((await stack.add_router(file_store=str(tmp_path))).router.url)
    batch = await batch_when(client, batch)
    assert (batch.status, batch.errors.data[0].code, batch.error_file_id) == ("failed", code, None)
    assert len((await client.files.content(batch.output_file_id)).content.splitlines()) == 3


@pytest.mark.parametrize("part", ["leases/{}", "work/{}/log/"])
async def test_a_batch_that_cannot_be_read_holds_up_no_other(stack, tmp_path, monkeypatch, part):
    first, unreadable = await half_done(stack, tmp_path, Script(ignored_prompts=(2003,)))
    first.stop.set()
    await first.life

    async def get(storage, path, get=Storage.get):
        if path.startswith(part.format(unreadable.id)):
            raise StorageFailed("an I/O error")
        return await get(storage, path)

    monkeypatch.setattr(Storage, "get", get)
    client = openai_of((await stack.add_router(file_store=str(tmp_path))).router.url)
    assert (await run_batch(client, numbered(2)))[0].status == "completed"


async def test_lines_wait_while_their_model_has_no_worker(stack):
    """It also takes the path for buckets, which is not that for folders."""
    front = await stack.start(file_store="memory:///batches", no_worker_seconds=0.1)
    embedder = await add_embedder(stack, ignored_prompts=(STUCK,))
    await until(lambda: any(pool.model == EMBEDDER and pool.available_workers for pool in front.router.pools))
    client = openai_of(front.router.url)
    lines = [line(first, "/v1/embeddings", model=EMBEDDER, input=[first, 1600]) for first in (1500, STUCK)]
    lines.append(line("bytes", "/v1/embeddings", model=EMBEDDER, input="Hi", encoding_format="bytes"))
    batch = await submit(client, lines, "/v1/embeddings")
    await batch_when(client, batch, lambda batch: batch.request_counts.completed)
    embedder.life.cancel()
    await until(lambda: all(pool.model != EMBEDDER for pool in front.router.pools))
    await add_embedder(stack)
    outputs, errors = await results_of(client, await batch_when(client, batch))
    assert (len(outputs), errors["bytes"]["response"]["status_code"]) == (2, 400)
    assert outputs[str(STUCK)]["response"]["body"]["data"][0]["embedding"][0] == 2


@pytest.mark.parametrize(("ceiling", "tiers"), [("default", ["flex", "default"]), ("flex", ["flex"])])
async def test_a_late_batch_is_promoted_if_its_team_may_be_and_expires_with_what_is_done(
    stack, tmp_path, ceiling, tiers
):
    (tmp_path / "keys.yaml").write_text(f"- {{name: team, key: secret, service_tier: {ceiling}}}")
    await stack.add_worker("generation", Script(ignored_prompts=(STUCK,)))
    front = await stack.add_router(file_store=str(tmp_path), keys=str(tmp_path / "keys.yaml"))
    client, seen = openai_of(front.router.url, "secret"), {}
    batch = await submit(client, [line("quick"), line("stuck", prompt=[STUCK])], completion_window="2s")

    def note_tiers(batch):
        for request in front.router.requests.live.values():
            if request.recorder.record.prompt_tokens == 1:
                seen[request.id] = request.service_tier
        return batch.status == "expired"

    outputs, errors = await results_of(client, await batch_when(client, batch, note_tiers))
    assert (list(outputs), errors["stuck"]["error"]["code"]) == (["quick"], "batch_expired")
    assert list(seen.values()) == tiers
    await stack.wait_until_idle()


async def test_a_batch_obeys_its_teams_limits_and_waits_while_the_team_has_no_key(stack, tmp_path, monkeypatch):
    monkeypatch.setattr(auth, "_REREAD_SECONDS", 0.01)
    (keys := tmp_path / "keys.yaml").write_text(team := "- {name: team, key: secret, concurrent_requests: 4}")
    script = Script(ignored_prompts=(2000, 2001))
    engine = (await stack.add_worker("generation", script)).engine
    front = await stack.add_router(file_store=str(tmp_path), keys=str(keys))
    batch = await submit(client := openai_of(front.router.url, "secret"), lines := numbered(6))
    await until(lambda: engine.submitted == 2)
    await client.completions.create(model="", prompt=[1500], max_tokens=1)  # the batch has left it room
    keys.write_text("[]")
    while (await front.http.get("/v1/files", headers={"x-api-key": "secret"})).is_success:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    script.ignored_prompts = ()
    engine._has_commands.set()
    await until(lambda: front.router.batches.claims.batches[0].unanswered == 4)
    assert engine.submitted == 3
    keys.write_text(team)
    await until(lambda: engine.submitted == 7)
    assert_answered((await results_of(client, await batch_when(client, batch)))[0], lines)


@pytest.mark.parametrize("limit", ["requests_per_minute: 20", "tokens_per_minute: 200", "concurrent_requests: 4"])
async def test_batches_leave_half_of_each_limit_to_their_teams_other_calls(stack, tmp_path, limit):
    (keys := tmp_path / "keys.yaml").write_text(f"- {{name: team, key: secret, {limit}}}")
    engine = (await stack.add_worker("generation", Script(ignored_prompts=(STUCK,)))).engine
    front = await stack.add_router(file_store=str(tmp_path), keys=str(keys))
    for _ in range(2):
        await submit(openai_of(front.router.url, "secret"), [line(n, prompt=[STUCK], max_tokens=9) for n in range(30)])
    half = 2 if "concurrent" in limit else 10
    await until(lambda: engine.submitted >= half and len(front.router.batches.claims._runs) == 2)
    await asyncio.sleep(0.2)
    calls = (front.http.post("/v1/completions", json=completion(7), headers={"x-api-key": "secret"}) for _ in range(2))
    assert [reply.status_code for reply in await asyncio.gather(*calls)] == [200, 200]


async def test_a_model_that_is_stuck_holds_up_no_other(stack, tmp_path):
    await add_small(stack, max_streams=1, ignored_prompts=(STUCK,))
    front = await stack.start(file_store=str(tmp_path))
    await until(lambda: sum(bool(pool.available_workers) for pool in front.router.pools) == 2)
    lines = [*(line(f"stuck {n}", model="small", prompt=[STUCK]) for n in range(50)), *numbered(3)]
    client = openai_of(front.router.url)
    await batch_when(client, await submit(client, lines), lambda batch: batch.request_counts.completed == 3)


async def test_a_batch_that_waits_for_its_turn_is_checked_and_can_be_cancelled(stack, tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "MOST_SENDING", 1)
    engine = (await stack.add_worker("generation", Script(ignored_prompts=(STUCK,)))).engine
    client = openai_of((await stack.add_router(file_store=str(tmp_path))).router.url)
    first, second, third = [await submit(client, lines) for lines in ([line(1, prompt=[STUCK])], [line(1)], [line(1)])]
    await batch_when(client, third, lambda batch: batch.status == "in_progress")
    await client.batches.cancel(second.id)
    assert ((await batch_when(client, second)).status, engine.submitted) == ("cancelled", 1)
    await client.batches.cancel(first.id)
    assert (await batch_when(client, third)).status == "completed"


async def test_shuffled_lines_compute_each_shared_prefix_once(stack, tmp_path):
    """The scripted engine, unlike vLLM, shares nothing between two prompts that it starts in one step."""
    engine = (await stack.add_worker("generation", Script(step_seconds=0.02))).engine
    client = openai_of((await stack.add_router(file_store=str(tmp_path))).router.url)
    lines = [line(n, prompt=[2000 + n % 3] * 320 + [3000 + n], max_tokens=1) for n in range(24)]
    batch, outputs, _ = await run_batch(client, lines)
    assert len(outputs) == 24
    assert engine.computed_tokens == 3 * 320 + 24
    assert batch.usage.input_tokens_details.cached_tokens == 21 * 320


async def test_files_that_have_expired_take_no_room_from_results(stack, tmp_path, monkeypatch):
    front = await stack.start(file_store=str(tmp_path), max_files_size=1 << 20)
    client, expiry = openai_of(front.router.url), {"anchor": "created_at", "seconds": 3600}
    await client.files.create(file=b" " * 1_000_000, purpose="batch", expires_after=expiry)
    monkeypatch.setattr(catalog, "time", type("Later", (), {"time": lambda: time.time() + 3601}))
    lines = [line("large", prompt=[1500], max_tokens=100, n=100), line("endless", prompt=[1500], max_tokens=100_000)]
    batch = await submit(client, lines)
    await batch_when(client, batch, lambda batch: batch.request_counts.completed)
    await until(lambda: all(path.stat().st_size < 1_000_000 for path in tmp_path.glob("*/*/callers/*/contents/*")))
    assert (await client.batches.retrieve(batch.id)).errors is None


async def test_lines_of_an_adapter_that_is_away_wait_and_hold_up_no_others(stack, tmp_path, monkeypatch):
    away = {"adapter"}
    monkeypatch.setattr(sender.Sender, "_is_away", lambda _, model: model in away)
    client = openai_of((await stack.start(file_store=str(tmp_path))).router.url)
    lines = [*(line(f"waits {n}", model="adapter", prompt="Hi") for n in range(8)), line(1, model="typo", prompt="Hi")]
    batch = await batch_when(client, await submit(client, lines), lambda batch: batch.request_counts.failed, seconds=5)
    assert batch.request_counts.failed == 1
    away.clear()
    assert (await batch_when(client, batch)).request_counts.failed == 9


async def test_a_line_that_no_worker_can_run_fails(stack, tmp_path):
    await stack.add_worker("generation", Script(refuses=True))
    client = openai_of((await stack.add_router(file_store=str(tmp_path), max_retries=0)).router.url)
    batch, _, errors = await run_batch(client, [line(1)])
    assert (batch.status, errors["1"]["response"]["status_code"]) == ("completed", 503)
    assert "gave up" in errors["1"]["response"]["body"]["error"]["message"]
