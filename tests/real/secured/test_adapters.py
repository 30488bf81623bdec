"""LoRA adapters across the fleet."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.cluster import MODEL
from harness.events import token_ids
from harness.requests import complete, random_tokens
from tests.support.adapters import merged_logprobs

LONG = {"max_tokens": 60, "ignore_eos": True, "return_token_ids": True}


def change(cluster, action, **fields):
    reply = cluster.http.post(f"/v1/{action}_lora_adapter", json=fields)
    time.sleep(1.5)  # the other router process hears of it
    return reply


@pytest.fixture
def second(cluster, adapters):
    change(cluster, "load", lora_name="second", lora_path=adapters["second"]).raise_for_status()
    yield "second"
    change(cluster, "unload", lora_name="second")


def test_each_adapter_answers_as_its_merged_weights_do_and_shares_no_kv(cluster, adapters, second):
    assert [model["id"] for model in cluster.get("/v1/models")["data"]] == [MODEL, "first", "second"]
    prompt, answers = random_tokens(140), set()
    for model in (MODEL, "first", second):
        reply = cluster.post(complete(prompt, model=model, logprobs=0, return_token_ids=True, ignore_eos=True))
        record, choice = cluster.record(reply), reply.json()["choices"][0]
        assert (record["cached_tokens"], record["transferred_tokens"]) == (0, len(prompt))
        expected = merged_logprobs(adapters.get(model), prompt, choice["token_ids"])
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=0.02)
        answers.add(round(sum(expected), 1))
    assert len(answers) == 3
    assert cluster.record(cluster.post(complete(prompt, model=second)))["cached_tokens"] == 128


def test_replaced_weights_do_not_find_the_old_kv(cluster, adapters, second):
    body = complete(random_tokens(140), model=second)
    cluster.post(body)
    assert change(cluster, "load", lora_name=second, lora_path=adapters["first"]).status_code == 400
    change(cluster, "load", lora_name=second, lora_path=adapters["first"], load_inplace=True).raise_for_status()
    reply = cluster.post(body)
    assert cluster.record(reply)["cached_tokens"] == 0
    assert reply.json()["choices"] == cluster.post(body | {"model": "first"}).json()["choices"]


def test_unloading_leaves_a_running_request_alone_and_then_the_name_is_404(cluster, second):
    body = complete(model=second, **LONG)
    expected = token_ids(cluster.events(body))
    with cluster.stream(body) as (_, events):
        first = next(events)
        change(cluster, "unload", lora_name=second).raise_for_status()
        assert token_ids([first, *events]) == expected
    assert cluster.http.post("/v1/completions", json=body).status_code == 404


def test_a_broken_adapter_is_refused(cluster, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{")
    pids = {worker["pid"] for worker in cluster.workers().values()}
    for path in (tmp_path, tmp_path / "missing"):
        assert change(cluster, "load", lora_name="broken", lora_path=str(path)).status_code == 400
    assert cluster.http.post("/v1/completions", json=complete(model="broken")).status_code == 404
    assert {worker["pid"] for worker in cluster.workers().values() if worker["state"] == "ready"} == pids


def test_a_worker_that_joins_later_has_the_adapters(cluster, second):
    bodies = [complete(model=model, **LONG) for model in ("first", second)]
    with ThreadPoolExecutor(2) as pool:
        expected = list(map(token_ids, pool.map(cluster.events, bodies)))
    cluster.signal("generation-0", signal.SIGKILL)
    cluster.wait_until_whole()
    for body, tokens in zip(bodies, expected, strict=True):
        reply = cluster.post(body)
        assert reply.json()["choices"][0]["token_ids"] == tokens
        assert cluster.record(reply)["generation_workers"] == ["generation-0"]
