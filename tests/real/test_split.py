"""Two real workers share long prefills, and give the tokens that one gives."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.cluster import baton_up
from harness.requests import complete, random_tokens
from tests.support.adapters import make_adapter

WORKERS = {"context-0", "generation-0"}
SAMPLED = {"temperature": 0.9, "seed": 3, "max_tokens": 6, "logprobs": 0, "return_token_ids": True}


@pytest.fixture(scope="module")
def split_cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    # With small blocks a split pays by a wide margin, however slow or uneven the machine is.
    flags = ["--dtype=float32", "--max-model-len=2048", "--block-size=32", f"--kv-disk={folder / 'kv'}"]
    with baton_up(folder, *flags, "--enable-lora", f"--lora-modules=a={make_adapter(folder / 'a', 0)}") as cluster:
        yield cluster


@pytest.fixture
def cluster(split_cluster):
    split_cluster.wait_until_whole()
    split_cluster.wait_until_nothing_is_held(30)
    return split_cluster


def answer(reply):
    choices = reply.json()["choices"]
    return [each["token_ids"] for each in choices], [each["logprobs"]["token_logprobs"] for each in choices]


def assert_same(reply, expected):
    (tokens, logprobs), (expected_tokens, expected_logprobs) = answer(reply), answer(expected)
    assert tokens == expected_tokens
    assert logprobs == [pytest.approx(each, abs=0.005) for each in expected_logprobs]


def on_one_worker(cluster, body):
    """A stream keeps the other one busy."""
    with cluster.stream(complete(max_tokens=2000, ignore_eos=True)) as (_, events):
        next(events)
        reply = cluster.post(body | {"cache_salt": "alone"})
    assert len(cluster.record(reply)["prefill_workers"]) == 1
    cluster.wait_until_nothing_is_held()
    return reply


@pytest.mark.parametrize(
    ("tokens", "fields"),
    [
        (768, {"n": 2}),
        (769, {"structured_outputs": {"regex": "[a-z ]+"}}),
        (700, {"lora": [{"name": "a", "scale": 0.5}]}),
    ],
    ids=["n, on a block's end", "a grammar, one token further", "an adapter"],
)
def test_tokens_are_those_of_one_worker(cluster, tokens, fields):
    body = complete(random_tokens(tokens), **SAMPLED, **fields)
    expected = on_one_worker(cluster, body)
    for salt in "abc":  # on a busy machine, a worker may be too late for the first round
        reply = cluster.post(body | {"cache_salt": salt})
        assert_same(reply, expected)
        if set(cluster.record(reply)["prefill_workers"]) == WORKERS:
            return
        cluster.wait_until_nothing_is_held()
    pytest.fail(f"the prefill was never shared: {cluster.record(reply)['scores']}")


@pytest.fixture(scope="module")
def long(split_cluster):
    body = complete(random_tokens(1300), **SAMPLED)
    return body, on_one_worker(split_cluster, body)


def members_once_under_way(cluster):
    """The helper, then the worker that will decode."""
    cluster.wait_until(lambda: all(each["running"] for each in cluster.workers().values()), "both prefill", 20)
    time.sleep(0.2)  # into the next round
    return sorted(WORKERS, key=lambda name: cluster.workers()[name]["reserved_streams"])


def test_a_short_prompt_does_not_wait_for_the_long_one(cluster, long):
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(cluster.post, long[0] | {"cache_salt": "short"})
        members_once_under_way(cluster)
        cluster.post(complete(max_tokens=1))
        assert not reply.done()
    assert_same(reply.result(), long[1])


def test_a_client_that_leaves_frees_both(cluster, long):
    with cluster.stream(long[0] | {"cache_salt": "leaves"}):
        members_once_under_way(cluster)
    cluster.wait_until_nothing_is_held()


@pytest.mark.parametrize(
    ("victim", "number"), [(0, signal.SIGSTOP), (1, signal.SIGKILL)], ids=["helper hangs", "decoder dies"]
)
def test_the_request_outlives_a_member_and_no_cache_keeps_the_broken_round(cluster, long, victim, number):
    body = long[0] | {"cache_salt": f"fault {number}"}
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(cluster.post, body)
        members = members_once_under_way(cluster)
        survivor = cluster.workers()[members[1 - victim]]["pid"]
        cluster.signal(members[victim], number, engine=True)
    assert_same(reply.result(), long[1])
    assert cluster.workers()[members[1 - victim]]["pid"] == survivor
    cluster.wait_until_whole()
    cluster.wait_until_nothing_is_held()
    with cluster.stream(complete(max_tokens=2000, ignore_eos=True)), ThreadPoolExecutor(2) as pool:
        for again in pool.map(cluster.post, [body] * 2):  # from the survivor's cache, or from the disk
            assert_same(again, long[1])
