"""Requests that would crash an engine, fit no worker, or fill the log."""

import json

from baton.scheduling.cache_shape import CPU_BLOCK_SIZE
from harness.requests import chat, complete, random_tokens


def test_prompt_logprobs_are_refused_with_lora_and_cost_no_worker(cluster):
    before = {each["pid"] for each in cluster.workers().values()}
    body = complete([f"Question {number}" for number in range(8)], echo=True, logprobs=1, max_tokens=0)
    reply = cluster.http.post("/v1/completions", json=body)
    assert (reply.status_code, "--enable-lora" in reply.text) == (400, True)
    cluster.post(complete())
    assert {each["pid"] for each in cluster.workers().values()} == before


def test_choices_that_overfill_the_cache_run_in_groups(handing_off):
    body = complete(random_tokens(140), max_tokens=3, temperature=1, ignore_eos=True)
    reply = handing_off.post(body | {"n": 100, "seed": 1})
    for index in (0, 49, 50, 99):
        alone = handing_off.post(body | {"seed": 1 + index}).json()["choices"][0]
        assert reply.json()["choices"][index]["text"] == alone["text"]
    assert [step["state"] for step in handing_off.final_record(reply)["timeline"]].count("prefilling") == 2
    handing_off.wait_until_nothing_is_held()


def test_each_grammar_gets_the_back_end_that_has_checked_it(handing_off):
    only_guidance = {"type": "integer", "multipleOf": 5, "minimum": 10, "maximum": 90}
    for _ in range(2):
        assert handing_off.post(complete(structured_outputs={"regex": "yes|no"})).json()["choices"][0]["text"] in (
            "yes",
            "no",
        )
        assert (
            int(handing_off.post(complete(structured_outputs={"json": only_guidance})).json()["choices"][0]["text"]) % 5
            == 0
        )


def test_a_thinking_budget_closes_the_reasoning(cluster):
    body = complete("Why is the sky blue?\n<think>", max_tokens=14, thinking_token_budget=5)
    assert "</think>" in cluster.post(body).json()["choices"][0]["text"]


def test_a_reply_has_the_engines_figures(handing_off):
    first, again = (handing_off.post(chat("word " * 300, cache_salt="new", ignore_eos=True)).json() for _ in range(2))
    details = [reply["usage"]["prompt_tokens_details"] for reply in (first, again)]
    whole = first["usage"]["prompt_tokens"] // CPU_BLOCK_SIZE * CPU_BLOCK_SIZE
    assert [(each["cached_tokens"], each["created_cache_tokens"]) for each in details] == [(0, whole), (whole, 0)]
    timings = ("time_to_first_token_ms", "generation_time_ms", "queue_time_ms", "mean_itl_ms", "tokens_per_second")
    assert all(first["metrics"][name] > 0 for name in timings)


def test_a_clients_mistake_is_no_error_line(cluster):
    before = len(cluster.server.log.read_text())
    for path, body in (
        ("/v1/completions", complete(model="unknown")),
        ("/v1/completions", complete(max_tokens=5000)),
        ("/v1/messages", chat("word " * 5000, model="first")),
    ):
        assert 400 <= cluster.http.post(path, json=body).status_code < 500
    cluster.post(complete())
    lines = [json.loads(line) for line in cluster.server.log.read_text()[before:].splitlines()]
    assert {line["level"] for line in lines} == {"info"}
