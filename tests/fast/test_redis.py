"""Redis going away, the forms of its URL, and what is stored in it."""

import asyncio
import re
import signal
import socket

import pytest
import trustme
from redis.asyncio import Redis

from baton.cli import doctor
from baton.cli.main import parse
from baton.common.errors import StartError
from baton.state.health import memory_share
from baton.state.members import Member, Members
from baton.state.quota import Quota
from baton.state.records import MAX_BUFFERED, Record, Records
from baton.state.store import RedisAway, Store
from harness.events import token_ids
from harness.programs import ROOT
from harness.redis_server import RedisServer
from harness.scripted import expected_tokens
from tests.support.stack import PROMPT, Stack, completion, until

pytestmark = pytest.mark.thorough


async def test_only_resumable_requests_and_look_ups_need_redis():
    with RedisServer() as redis:
        async with Stack(redis.url) as stack:
            front = await stack.start()
            async with front.stream(completion(200)) as (first, events):
                redis.kill()
                assert token_ids([event async for event in events]) == expected_tokens(PROMPT, 200)
            assert (await front.http.post("/v1/completions", json=completion())).status_code == 200
            record = f"/v1/requests/{first.headers['X-Request-Id']}"
            resumable = await front.http.post("/v1/completions", json=completion(), headers={"Idempotency-Key": "k"})
            for reply in (resumable, await front.http.get(record)):
                assert (reply.status_code, reply.json()["error"]["message"]) == (503, "this needs Redis, which is away")

            redis.start()
            newcomer = await stack.add_router()
            await until(lambda: not front.router.records._buffer)
            assert (await newcomer.http.get(record)).json()["state"] == "finished"


async def test_a_frozen_redis_holds_up_no_ordinary_request():
    with RedisServer() as redis:
        async with Stack(redis.url) as stack:
            front = await stack.start()
            redis.process.send_signal(signal.SIGSTOP)
            assert (await front.http.post("/v1/completions", json=completion())).status_code == 200
            assert front.router.store.is_up  # so the reply came before any call to Redis gave up
            redis.process.send_signal(signal.SIGCONT)


async def test_a_record_is_found_while_it_is_being_written(redis):
    store = Store(redis.url, "racing")
    records, run = Records(store, Quota(store, 60), int), store.run
    records.save(Record("req_1", "caller", "router", 0, 0))

    async def overtaken_by_the_write(*arguments):
        store.run = run
        answer = await run(*arguments)
        await records.flush()
        return answer

    store.run = overtaken_by_the_write
    assert await records.load("req_1")
    await store.close()


async def test_buffered_writes_are_bounded():
    dropped = []
    store = Store("redis://127.0.0.1:1", "test")
    records = Records(store, Quota(store, 60), lambda: dropped.append(1))
    for index in range(MAX_BUFFERED + 7):
        records.save(Record(str(index), "caller", "router", 0.0))
    assert len(dropped) == 7


async def test_a_final_state_is_left_only_by_a_later_owner(redis):
    store = Store(redis.url, "transitions")
    records = Records(store, Quota(store, 60), int)
    for epoch, state, expected in [
        (1, "generating", "generating"),
        (1, "queued", "queued"),
        (1, "cancelled", "cancelled"),
        (1, "generating", "cancelled"),
        (2, "prefilling", "prefilling"),
        (1, "failed", "prefilling"),
    ]:
        records.save(Record("id", "caller", "router", 0.0, epoch, state))
        await records.flush()
        assert (await records.load("id")).state == expected
    await store.close()


async def assert_works(url):
    store, member = Store(url, "urls"), Member("worker", "context", "127.0.0.1:9000", 1)
    try:
        await Members(store).beat(member)
        assert await Members(store).live() == [member]
    finally:
        await store.close()


async def test_a_url_with_a_password():
    with RedisServer("requirepass p@ss") as redis:
        await assert_works(f"redis://:p%40ss@127.0.0.1:{redis.port}/2")
        with pytest.raises(RedisAway):
            await assert_works(f"redis://:wrong@127.0.0.1:{redis.port}")


async def test_a_url_with_tls(tmp_path):
    authority, ca, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "server.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    tls = ("port 0", "tls-port {port}", f"tls-cert-file {pem}", f"tls-key-file {pem}", "tls-auth-clients no")
    with RedisServer(*tls) as redis:
        await assert_works(f"rediss://127.0.0.1:{redis.port}?ssl_ca_certs={ca}")
        with pytest.raises(RedisAway):
            await assert_works(f"rediss://127.0.0.1:{redis.port}")


async def test_a_url_with_sentinel():
    with RedisServer("requirepass secret") as redis:
        watch = (f"sentinel monitor main 127.0.0.1 {redis.port} 1", "sentinel auth-pass main secret")
        with RedisServer(*watch, program="redis-sentinel") as sentinel:
            await asyncio.sleep(0.05)
            await assert_works(f"redis+sentinel://:secret@127.0.0.1:{sentinel.port}/main/1")


@pytest.mark.parametrize(
    "url", ["localhost:6379", "http://:secret@host", "redis+sentinel://:secret@host", "redis://h:x"]
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(StartError, match="must have the form") as caught:
        Store(url, "test")
    assert "secret" not in str(caught.value)


def test_an_unknown_option_in_the_url_stops_the_start():
    with pytest.raises(StartError, match="options that redis-py knows"):
        Store("redis://127.0.0.1:1?ssl=true", "test")


async def test_a_connection_to_a_demoted_primary_is_dropped():
    with RedisServer() as redis:
        store, admin = Store(redis.url, "test"), Redis.from_url(redis.url, protocol=2)
        write = "return redis.call('SET', KEYS[1], 1)"
        await store.run(write, ["key"])
        before = await store._redis.client_id()
        await admin.replicaof("127.0.0.1", redis.port)
        with pytest.raises(RedisAway):
            await store.run(write, ["key"])
        assert await store._redis.client_id() != before
        await admin.aclose()
        await store.close()


async def test_sentinel_serves_many_calls_behind_a_silent_first_one():
    with (
        RedisServer() as primary,
        socket.create_server(("127.0.0.1", 0)) as silent,
        RedisServer(f"sentinel monitor main 127.0.0.1 {primary.port} 1", program="redis-sentinel") as sentinel,
    ):
        store = Store(f"redis+sentinel://127.0.0.1:{silent.getsockname()[1]},127.0.0.1:{sentinel.port}/main", "test")
        assert await asyncio.gather(*(store.run("return 1", []) for _ in range(400))) == [1] * 400
        await store.close()


async def test_a_full_redis_fails_doctors_probe():
    with RedisServer("maxmemory 1") as redis:
        store = Store(redis.url, "test")
        with pytest.raises(RedisAway) as caught:
            await memory_share(store)
        assert "maxmemory" in caught.value.cause
        await store.close()


async def test_the_documented_acl_is_enough():
    rules = re.search(r"ACL SETUSER baton (.*)", (ROOT / "docs" / "configuration.md").read_text())[1]
    sources = "".join(path.read_text() for path in (ROOT / "services" / "state").glob("*.py"))
    assert {f"+{name.lower()}" for name in re.findall(r"redis\.p?call\('(\w+)'", sources)} <= set(rules.split())
    with RedisServer(f"user baton {rules.replace('baton:*', '*')}", "user default off") as redis:
        async with Stack(redis.url.replace("//", "//baton:PASSWORD@") + "/1") as stack:
            front = await stack.start()
            reply = await front.http.post(
                "/v1/responses", json={"input": "Hi", "max_output_tokens": 2}, headers={"Idempotency-Key": "k"}
            )
            await asyncio.sleep(0.2)
            assert (await front.http.get(f"/v1/requests/{reply.json()['id']}")).json()["state"] == "finished"


@pytest.mark.parametrize(("cluster", "is_found"), [("mine", True), ("other", False)])
async def test_doctor_looks_in_the_given_cluster(redis, cluster, is_found):
    async with Stack(redis.url, cluster="mine") as stack:
        await stack.start()
        args = parse(["doctor", f"--redis={redis.url}", f"--cluster={cluster}"])
        findings = await asyncio.to_thread(lambda: list(doctor._redis(args)))
    assert (not any(finding.mend for finding in findings)) == is_found
