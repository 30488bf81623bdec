"""LoRA adapters across the fleet."""

import itertools
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.cluster import MODEL
from harness.events import token_ids
from harness.requests import complete, random_tokens
from tests.support.adapters import merged_logprobs

LONG = {"max_tokens": 150, "ignore_eos": True, "return_token_ids": True}


def change(cluster, action, **fields):
    return cluster.http.post(f"/v1/{action}_lora_adapter", json=fields)


def assert_all_differ(answers):
    """Otherwise the wrong weights could pass for the right ones."""
    for one, other in itertools.combinations(answers, 2):
        assert one != pytest.approx(other, abs=0.02)


@pytest.fixture
def second(handing_off, adapters):
    change(handing_off, "load", lora_name="second", lora_path=adapters["second"]).raise_for_status()
    yield "second"
    change(handing_off, "unload", lora_name="second")


def test_each_adapter_answers_as_its_merged_weights_do_and_shares_no_kv(handing_off, weights, adapters, second):
    assert [model["id"] for model in handing_off.get("/v1/models")["data"]] == [MODEL, "first", "second"]
    prompt, answers = random_tokens(140), []
    for model in (MODEL, "first", second):
        reply = handing_off.post(complete(prompt, model=model, logprobs=0, return_token_ids=True, ignore_eos=True))
        record, choice = handing_off.record(reply), reply.json()["choices"][0]
        assert (record["cached_tokens"], record["transferred_tokens"]) == (0, len(prompt))
        expected = merged_logprobs(
            weights, {adapters[model]: 1} if model in adapters else {}, prompt, choice["token_ids"]
        )
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=0.02)
        answers.append(expected)
    assert_all_differ(answers)
    assert handing_off.record(handing_off.post(complete(prompt, model=second)))["cached_tokens"] == 128


def test_other_routers_serve_an_adapter_from_its_load_until_its_unload(cluster, handing_off, second):
    body = complete(model=second, return_token_ids=True)

    def status():
        return cluster.http.post("/v1/completions", json=body).status_code

    def answer(router):
        return router.http.post("/v1/completions", json=body).json().get("choices")

    expected = answer(handing_off)
    assert expected[0]["token_ids"]
    cluster.wait_until(lambda: answer(cluster) == expected, "the other router serves it", 10)
    change(handing_off, "unload", lora_name=second).raise_for_status()
    cluster.wait_until(lambda: status() == 404, "the other router refuses it", 10)


def test_replaced_weights_do_not_find_the_old_kv(handing_off, adapters, second):
    body = complete(random_tokens(140), model=second)
    handing_off.post(body)
    assert change(handing_off, "load", lora_name=second, lora_path=adapters["first"]).status_code == 400
    change(handing_off, "load", lora_name=second, lora_path=adapters["first"], load_inplace=True).raise_for_status()
    reply = handing_off.post(body)
    assert handing_off.record(reply)["cached_tokens"] == 0
    assert reply.json()["choices"] == handing_off.post(body | {"model": "first"}).json()["choices"]


def test_weights_saved_over_an_adapter_never_meet_its_old_kv(handing_off, adapters, second, tmp_path):
    shutil.copytree(adapters[second], tmp_path, dirs_exist_ok=True)
    change(handing_off, "load", lora_name="tuned", lora_path=str(tmp_path)).raise_for_status()
    prompt = random_tokens(140)

    def ask(model):
        reply = handing_off.post(complete(prompt, model=model, logprobs=0, max_tokens=3, ignore_eos=True))
        return reply.json()["choices"][0]["logprobs"]["token_logprobs"], handing_off.record(reply)["cached_tokens"]

    old, _ = ask("tuned")
    shutil.copy(f"{adapters['first']}/adapter_model.safetensors", tmp_path)
    assert ask("tuned") == (pytest.approx(old, abs=0.002), 128)
    (new, _), _ = ask("first"), ask(second)  # a worker keeps two adapters, so it now has to read that one again
    assert new != pytest.approx(old, abs=0.02)
    assert ask("tuned") == (pytest.approx(new, abs=0.002), 0)
    change(handing_off, "unload", lora_name="tuned")


def test_unloading_leaves_a_running_request_alone_and_then_the_name_is_404(handing_off, second):
    body = complete(model=second, **LONG)
    expected = token_ids(handing_off.events(body))
    with handing_off.stream(body) as (_, events):
        first = next(events)
        change(handing_off, "unload", lora_name=second).raise_for_status()
        assert token_ids([first, *events]) == expected
    assert handing_off.http.post("/v1/completions", json=body).status_code == 404


def test_a_broken_adapter_is_refused(handing_off, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{")
    pids = {worker["pid"] for worker in handing_off.workers().values()}
    for path in (tmp_path, tmp_path / "missing"):
        assert change(handing_off, "load", lora_name="broken", lora_path=str(path)).status_code == 400
    assert handing_off.http.post("/v1/completions", json=complete(model="broken")).status_code == 404
    assert {worker["pid"] for worker in handing_off.workers().values() if worker["state"] == "ready"} == pids


@pytest.fixture
def wide(handing_off, adapters):
    change(handing_off, "load", lora_name="wide", lora_path=adapters["wide"]).raise_for_status()
    yield "wide"
    change(handing_off, "unload", lora_name="wide")


def entries(scales):
    return [{"name": name, "scale": scale} for name, scale in scales.items()]


def test_each_mix_answers_as_its_merged_weights_do_and_shares_kv_only_with_itself(handing_off, weights, adapters, wide):
    prompt, answers = random_tokens(140), []
    for scales in ({"first": 0.5, wide: -0.7}, {"first": 0.5, wide: 0.7}, {"first": -0.5, wide: 0}):
        body = complete(prompt, lora=entries(scales), logprobs=0, return_token_ids=True, ignore_eos=True)
        reply = handing_off.post(body)
        record, choice = handing_off.record(reply), reply.json()["choices"][0]
        assert (record["cached_tokens"], record["transferred_tokens"]) == (0, len(prompt))
        assert record["adapters"] == {name: scale for name, scale in scales.items() if scale}
        by_folder = {adapters[name]: scale for name, scale in scales.items()}
        expected = merged_logprobs(weights, by_folder, prompt, choice["token_ids"])
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=0.02)
        answers.append(expected)
    assert_all_differ(answers)
    again = handing_off.post(complete(prompt, lora=entries({wide: -0.7, "first": 0.5})))
    assert handing_off.record(again)["cached_tokens"] == 128


def test_more_mixes_than_an_engine_keeps_give_the_answers_that_each_gives_alone(handing_off):
    bodies = [complete(lora=entries({"first": step / 10}), logprobs=0, max_tokens=2) for step in range(-6, 7) if step]

    def logprobs(body):
        return handing_off.post(body).json()["choices"][0]["logprobs"]["token_logprobs"]

    alone = list(map(logprobs, bodies))
    with ThreadPoolExecutor(len(bodies)) as pool:
        assert list(pool.map(logprobs, bodies)) == [pytest.approx(each, abs=0.002) for each in alone]
    assert len({(round(first, 3), round(second, 3)) for first, second in alone}) == len(bodies)


def test_ranks_that_sum_past_the_limit_get_a_status_even_in_a_stream(handing_off, second, wide):
    body = complete(lora=entries({"first": 1, second: 1, wide: 1}), stream=True)
    reply = handing_off.http.post("/v1/completions", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "lora")
    assert "sum to 20, and --max-lora-rank is 16" in reply.text


def test_a_mix_outlives_its_worker_and_one_that_joins_later_has_the_adapters(handing_off, second):
    bodies = [complete(model=model, **LONG) for model in ("first", second)]
    with ThreadPoolExecutor(2) as pool:
        expected = list(map(token_ids, pool.map(handing_off.events, bodies)))
    mixed = complete(lora=entries({"first": 0.4, second: -0.3}), **LONG)
    undisturbed = token_ids(handing_off.events(mixed))
    with handing_off.stream(mixed) as (reply, events):
        early = list(itertools.islice(events, 5))
        handing_off.signal("generation-0", signal.SIGKILL)
        assert token_ids([*early, *events]) == undisturbed
    assert handing_off.final_record(reply)["generation_workers"] == ["generation-0", "context-0"]
    handing_off.wait_until_whole()
    for body, tokens in zip(bodies, expected, strict=True):
        reply = handing_off.post(body)
        assert reply.json()["choices"][0]["token_ids"] == tokens
        assert handing_off.record(reply)["generation_workers"] == ["generation-0"]
