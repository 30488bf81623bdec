"""Cache hits, families, the order of prefills, and blocks that are freed."""

from concurrent.futures import ThreadPoolExecutor, wait

import httpx
import pytest

from baton.scheduling.cache_shape import CPU_BLOCK_SIZE as BLOCK
from harness.requests import SEEDED, complete, random_tokens


def test_by_default_a_next_turn_finds_its_history(cluster):
    prompt = random_tokens(8 * BLOCK + 10)
    cluster.post(complete(prompt, max_tokens=2))
    cluster.wait_until_nothing_is_held()  # by that report, the router has the cache events too
    record = cluster.record(cluster.post(complete(prompt + random_tokens(20), max_tokens=2)))
    assert (record["placement"], record["cached_tokens"], record["recomputed_tokens"]) == ("local", 8 * BLOCK, 0)


def test_a_next_turn_returns_to_its_history_and_moves_only_what_is_new(handing_off):
    prompt = random_tokens(8 * BLOCK + 10)
    first = handing_off.post(complete(prompt))
    assert first.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    for extra in (20, 30, 40):
        handing_off.wait_until_nothing_is_held()
        later = handing_off.post(complete(prompt + random_tokens(extra)))
        assert later.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 8 * BLOCK
        record = handing_off.record(later)
        assert record["generation_workers"] == handing_off.record(first)["generation_workers"]
        assert record["transferred_tokens"] == 10 + extra


def test_a_next_turn_fetches_the_last_answer_and_says_the_same(handing_off):
    prompt, long = random_tokens(BLOCK - 12), {"ignore_eos": True, "return_token_ids": True}
    history = (
        prompt + handing_off.post(complete(prompt, max_tokens=BLOCK + 20, **long)).json()["choices"][0]["token_ids"]
    )
    handing_off.wait_until_nothing_is_held()
    body = complete(history + random_tokens(20), **SEEDED, **long)

    warm, cold = handing_off.post(body), handing_off.post(body | {"cache_salt": "cold"})

    record = handing_off.record(warm)
    assert record["cached_tokens"] == record["pulled_tokens"] + record["restored_tokens"] == 2 * BLOCK
    assert warm.json()["choices"] == cold.json()["choices"]
    assert handing_off.metrics()["baton_prompt_kv_tokens_total"] >= 2 * len(body["prompt"])
    handing_off.wait_until_nothing_is_held()


def test_a_salt_keeps_caches_apart(handing_off):
    prompt = random_tokens(BLOCK + 1)
    records = [handing_off.record(handing_off.post(complete(prompt, cache_salt=salt, max_tokens=2))) for salt in "aba"]
    assert [record["cached_tokens"] for record in records] == [0, 0, BLOCK]
    assert records[1]["transferred_tokens"] == BLOCK + 1


def test_a_family_is_prefilled_once_and_transferred_once(handing_off):
    def computed():
        totals = [handing_off.metrics(worker) for worker in handing_off.workers()]
        return sum(each["vllm_job:prompt_tokens_total"] - each["vllm:prompt_tokens_cached_total"] for each in totals)

    before, size = computed(), 2 * BLOCK + 20
    record = handing_off.record(handing_off.post(complete(random_tokens(size), n=8, **SEEDED)))
    assert (record["transferred_tokens"], record["recomputed_tokens"]) == (size, 0)
    assert size <= computed() - before <= size + 8  # each choice samples from the last token


def test_a_short_prompt_passes_a_long_one_unless_that_has_priority(handing_off):
    for priority, short_wins in ((0, True), (-1, False)):
        handing_off.wait_until_nothing_is_held()
        with ThreadPoolExecutor(2) as pool:
            long = pool.submit(handing_off.post, complete(random_tokens(1200), max_tokens=1, priority=priority))
            handing_off.wait_until(lambda: handing_off.workers()["context-0"]["running"], "the long prefill has begun")
            short = pool.submit(handing_off.post, complete(random_tokens(150), max_tokens=1))
            assert wait([long, short], return_when="FIRST_COMPLETED").done == {short if short_wins else long}


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(("phase", "prompt_tokens"), [("context", 2000), ("generation", 10)])
def test_a_disconnect_frees_the_blocks(handing_off, stream, phase, prompt_tokens):
    def is_running():
        return any(each["running"] for each in handing_off.workers().values() if each["role"] == phase)

    body = complete(random_tokens(prompt_tokens), max_tokens=2048 - prompt_tokens, ignore_eos=True, stream=stream)
    body |= {"n": 2, "temperature": 1}
    with httpx.Client(base_url=handing_off.url, trust_env=False) as client, ThreadPoolExecutor(1) as pool:
        request = client.build_request("POST", "/v1/completions", json=body, timeout=1.5)
        asking = pool.submit(client.send, request, stream=True)
        handing_off.wait_until(is_running, "the request runs", 30)
        if stream:
            asking.result().close()
        else:
            assert isinstance(asking.exception(), httpx.ReadTimeout)
    handing_off.wait_until_nothing_is_held(3)  # less than a lease, and than the work
