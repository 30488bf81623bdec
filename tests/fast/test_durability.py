"""What was acknowledged is in Redis's file, or the request got an error."""

import asyncio
import resource
import signal
from pathlib import Path

import pytest

from baton.state.adapters import AdapterChange, StoredAdapters
from baton.state.members import Member, Members
from baton.state.store import RedisAway, Store
from harness.events import parse_events
from harness.redis_server import RedisServer
from tests.support.stack import Stack, completion, until

pytestmark = pytest.mark.thorough

HELLO = {"input": "Hello", "max_output_tokens": 4}
RESUMABLE = {"Idempotency-Key": "key"}


@pytest.fixture
def redis():
    """A write past its limit on a file's size fails, as one to a full disk does."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGXFSZ])
    with RedisServer("appendonly yes", "appendfsync everysec", "hz 100") as server:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield server


def file_size(redis) -> int:
    return sum(path.stat().st_size for path in Path(f"/proc/{redis.process.pid}/cwd").glob("*/*.aof"))


def fill_disk(redis, room=0):
    resource.prlimit(redis.process.pid, resource.RLIMIT_FSIZE, (file_size(redis) + room, resource.RLIM_INFINITY))


def refusal(reply) -> str:
    """Its message, whether or not a stream had begun."""
    if reply.status_code != 200:
        assert reply.status_code == 503
        return reply.json()["error"]["message"]
    assert "response.completed" not in reply.text
    return parse_events(reply.text)[-1].data["message"]


async def test_responses_deletes_and_logs_outlive_a_kill(redis, stack):
    front = await stack.start()
    kept, deleted = [(await front.http.post("/v1/responses", json=HELLO)).json() for _ in range(2)]
    await front.http.delete(f"/v1/responses/{deleted['id']}")
    first = await front.http.post("/v1/completions", json=completion(), headers=RESUMABLE)
    redis.kill()
    redis.start()
    other = await stack.add_router()
    assert (await other.http.get(f"/v1/responses/{kept['id']}")).json() == kept
    assert (await other.http.get(f"/v1/responses/{deleted['id']}")).status_code == 404
    assert (await other.http.post("/v1/completions", json=completion(), headers=RESUMABLE)).json() == first.json()


@pytest.mark.parametrize("stream", [False, True])
async def test_a_response_fails_if_redis_goes_while_it_is_made(redis, stack, stream):
    front, body = await stack.start(), HELLO | {"max_output_tokens": 100, "stream": stream}
    during = asyncio.create_task(front.http.post("/v1/responses", json=body))
    await until(lambda: any(each.engine.jobs for each in stack.workers))
    redis.kill()
    assert refusal(await during) == "this needs Redis, which is away"
    submitted = [each.engine.submitted for each in stack.workers]
    assert (await front.http.post("/v1/responses", json=body)).status_code == 503
    assert [each.engine.submitted for each in stack.workers] == submitted
    assert (await front.http.post("/v1/responses", json=HELLO | {"store": False})).status_code == 200


async def test_without_redis_only_a_request_that_asks_to_be_stored_is_refused():
    async with Stack(None) as stack:
        worker = await stack.add_worker("generation")
        front = await stack.add_router(workers=(f"127.0.0.1:{worker.worker.settings.port}",))
        for fields, status in [({}, 200), ({"store": None}, 200), ({"store": False}, 200), ({"store": True}, 400)]:
            reply = await front.http.post("/v1/responses", json=HELLO | fields)
            assert reply.status_code == status
        assert "--redis" in reply.json()["error"]["message"]


async def test_a_full_disk_is_named_and_serving_goes_on(redis, stack):
    front = await stack.start()
    kept = (await front.http.post("/v1/responses", json=HELLO)).json()
    fill_disk(redis, room=20_000)  # for records, so that the write which fails is the response's own
    large = HELLO | {"metadata": {"note": "x" * 50_000}}
    for reply in (
        await front.http.post("/v1/responses", json=large),
        await front.http.post("/v1/responses", json=HELLO | {"stream": True}),
        await front.http.post("/v1/completions", json=completion(), headers=RESUMABLE),
        await front.http.delete(f"/v1/responses/{kept['id']}"),
    ):
        assert "its disk (MISCONF Errors writing to the AOF file: No space left on device)" in refusal(reply)
    assert (await front.http.post("/v1/completions", json=completion())).status_code == 200
    assert (await front.http.get(f"/v1/responses/{kept['id']}")).json() == kept
    assert front.router.store.state == "full"

    fill_disk(redis, room=1 << 30)
    await until(lambda: front.router.store.state == "up")
    assert (await front.http.post("/v1/responses", json=large)).status_code == 200


async def test_an_adapter_that_is_not_on_file_is_an_error(redis):
    store = Store(redis.url, "test")
    fill_disk(redis)
    with pytest.raises(RedisAway, match="MISCONF"):
        await StoredAdapters(store, "model", is_first=True).merge([AdapterChange("sql", "/sql", 5)])
    await store.close()


async def test_a_full_redis_is_named_and_still_finds_workers(redis, stack):
    front = await stack.start()
    kept = f"/v1/responses/{(await front.http.post('/v1/responses', json=HELLO)).json()['id']}"
    await front.router.store._redis.config_set("maxmemory", 1)
    for reply in (
        await front.http.post("/v1/responses", json=HELLO),
        await front.http.post("/v1/completions", json=completion(), headers=RESUMABLE),
    ):
        assert "full (OOM" in refusal(reply)
    await stack.add_worker("generation")
    await until(lambda: front.router.pool.available_workers == 3)
    assert (await front.http.post("/v1/completions", json=completion())).status_code == 200
    assert [(await call(kept)).status_code for call in (front.http.get, front.http.delete)] == [200, 200]


async def test_heartbeats_write_nothing_to_disk(redis):
    store, member = Store(redis.url, "test"), Member("worker", "context", "127.0.0.1:9000", 1)
    await Members(store).beat(member)
    assert await Members(store).live() == [member]
    assert file_size(redis) == 0
    await store.close()


@pytest.mark.parametrize(
    "states",
    [[(10, 0)], [(10, 5), (10, 9), (19, 3)], [(90, 5), (90, 5), (20, 0)]],
    ids=["at once", "late", "rewritten"],
)
async def test_a_write_that_redis_has_put_off_is_waited_for(states):
    store, answers = Store(None, "test"), iter(states)

    async def run(script, keys):
        return next(answers)

    store.run = run
    await store.wait_until_on_file()
    assert not list(answers)
