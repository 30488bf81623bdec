"""Each version of what Baton stores, byte for byte. Every later release must open these."""

import hashlib

import pytest

from baton.router.request.caller import Caller
from baton.scheduling.shares import Tenant
from baton.state.adapters import AdapterChange, StoredAdapters
from baton.state.former_keys import FormerKeys
from baton.state.quota import Quota
from baton.state.records import Records, Step
from baton.state.store import Store
from baton.state.token_logs import Entry, Head, TokenLogs
from baton.v1.types_pb2 import Output
from baton.vllm_forms.arrays import logprob_columns


@pytest.fixture
async def store(redis):
    store = Store(redis.url, "v1")
    yield store
    await store.close()


def open_log(store, key):
    logs, caller = TokenLogs(store, Quota(store, 60), FormerKeys(store)), Caller("anyone", "credential", Tenant(""))
    return logs.open(caller, key, "digest", "req_2", resuming=True)


async def test_a_record(store):
    stored = (
        b'{"id":"req_1","caller":"anyone","router":"router-0","created":1.5,"epoch":0,"state":"finished",'
        b'"context_worker":"context-0","generation_workers":["generation-0"],"placement":"disaggregated",'
        b'"placement_reason":"always","prompt_tokens":9,"output_tokens":4,"cached_tokens":0,"transferred_tokens":9,'
        b'"recomputed_tokens":0,"timings":{"total_seconds":0.5},"timeline":[{"seconds":0.0,"state":"queued"}],'
        b'"error":null,"version":1}'
    )
    await store._redis.hset("v1:request:req_1", mapping={"epoch": 0, "final": 1, "record": stored})
    record = await Records(store, Quota(store, 60), int).load("req_1")
    assert (record.state, record.generation_workers, record.transferred_tokens) == ("finished", ["generation-0"], 9)
    assert (record.timings, record.timeline) == ({"total_seconds": 0.5}, [Step(0.0, "queued")])


async def test_a_token_log(store):
    name = "v1:log:" + hashlib.sha256(b"credential\0key").hexdigest()
    head = b'{"request_id":"req_1","created":1790000000,"id_seed":7,"version":1}'
    await store._redis.hset(name, mapping={"head": head, "body": "digest", "owner": "gone", "epoch": 1})
    await store._redis.rpush(f"{name}:entries", b"\x92\x02\xc4\x0c\x10\x01\x1a\x02\xe8\x072\x04stop")
    lease = await open_log(store, b"key")
    (entry,) = lease.entries
    assert (lease.head, lease.epoch, entry.prompt) == (Head("req_1", 1790000000, 7, version=1), 2, 2)
    assert Output.FromString(entry.output) == Output(choice=1, token_ids=[1000], finish_reason="stop")


async def test_a_token_log_with_logprobs_in_vllms_own_form(store):
    name = "v1:log:" + hashlib.sha256(b"credential\0logprobs").hexdigest()
    head = b'{"request_id":"req_1","created":1790000000,"id_seed":9223372036854775807,"version":1}'
    output = bytes.fromhex(
        "1a010722379493a33c6934920102d703070000000800000093a33c6634920102d703000000bf0000c0bf93a33c69389101d70301000000"
        "00000000c02a3c9593a5696e743332920102d703050000000600000093a7666c6f61743332920102d703000000c0000080be93a5696e74"
        "33329101d60303000000c0c0"
    )
    await store._redis.hset(name, mapping={"head": head, "body": "digest", "owner": "gone", "epoch": 1})
    await store._redis.rpush(f"{name}:entries", b"\x92\x00\xc4%c%s" % (len(output), output))
    log = await open_log(store, b"logprobs")
    await TokenLogs(store, Quota(store, 60), FormerKeys(store)).append(log, 1, [Entry(0, b"\x1a\x01\x08")])
    entry, added = (await open_log(store, b"logprobs")).entries
    found = [
        [each.tolist() for each in logprob_columns(it)]
        for it in (entry.read().output_logprobs, entry.read().input_logprobs)
    ]
    assert found == [[[[7, 8]], [[-0.5, -1.5]], [1]], [[[5, 6]], [[-2.0, -0.25]], [3]]]
    assert added.read().token_ids == [8]


async def test_a_token_log_of_version_2_opens_and_grows(store):
    name = "v1:log:" + hashlib.sha256(b"credential\0second").hexdigest()
    head = b'{"request_id":"req_1","created":1790000000,"id_seed":7,"version":2}'
    await store._redis.hset(name, mapping={"head": head, "body": "digest", "owner": "gone", "epoch": 1, "length": 1})
    await store._redis.rpush(f"{name}:entries", b"\x92\x00\xc4\x03\x1a\x01\x07")
    log = await open_log(store, b"second")
    assert log.head.local_time.timestamp() == 1790000000
    await TokenLogs(store, Quota(store, 60), FormerKeys(store)).append(log, 1, [Entry(0, b"\x1a\x01\x08")])
    assert [entry.read().token_ids for entry in (await open_log(store, b"second")).entries] == [[7], [8]]


def test_an_entry_of_version_2():
    output = Entry(
        0,
        bytes.fromhex(
            "1a0107623a0a110a05696e743332120201011a040700000012130a07666c6f61743332"
            "120201011a04000000bf1a100a05696e7433321201011a0401000000"
        ),
    ).read()
    assert [each.tolist() for each in logprob_columns(output.output_logprobs)] == [[[7]], [[-0.5]], [1]]


async def test_an_adapter(store):
    await store._redis.hset("v1:adapters", "sql", b'{"name":"sql","path":"/adapters/sql","changed":5,"version":1}')
    found = [AdapterChange("sql", "/adapters/sql", 5)]
    for model, is_first, expected in [("b", False, []), ("a", True, found), ("b", True, []), ("a", False, found)]:
        assert await StoredAdapters(store, model, is_first=is_first).merge([]) == expected
