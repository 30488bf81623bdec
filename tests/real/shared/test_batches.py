"""Batches on real engines, through both SDKs."""

import os
import signal

from harness.cluster import MODEL
from tests.support.batches import (
    anthropic_of,
    batch_when,
    line,
    message_results,
    openai_of,
    results_of,
    run_batch,
    submit,
)

CHAT = "/v1/chat/completions"


def ask(text):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 8, "temperature": 0}


def active_requests(router):
    return next(each["active"] for each in router.get("/admin/cluster")["routers"] if each["url"] == router.url)


def flex_requests(cluster):
    return sum(row["requests"] for row in cluster.get("/v1/usage")["data"] if row["service_tier"] == "flex")


async def test_a_line_gets_the_answer_of_an_ordinary_request_through_either_api(cluster):
    body = ask("What is the capital of France?")
    text = cluster.post(body).json()["choices"][0]["message"]["content"]
    _, outputs, errors = await run_batch(
        openai_of(cluster.url), [line(1, CHAT, **body), line(2, CHAT, messages=1)], CHAT
    )
    assert outputs["1"]["response"]["body"]["choices"][0]["message"]["content"] == text
    assert errors["2"]["response"]["status_code"] == 400
    client = anthropic_of(cluster.routers[1].url)
    batch = await client.messages.batches.create(requests=[{"custom_id": "a", "params": body | {"model": MODEL}}])
    assert (await message_results(client, batch))["a"].message.content[0].text == text


async def test_shuffled_lines_compute_each_shared_prefix_once(cluster):
    lines = [line(n, prompt=[*range(20_000 + n % 2, 20_256 + n % 2), 3000 + n], max_tokens=1) for n in range(12)]
    batch, _, _ = await run_batch(openai_of(cluster.url), lines)
    assert batch.usage.input_tokens - batch.usage.input_tokens_details.cached_tokens == 2 * 256 + 12


async def test_a_batch_outlives_its_router(cluster):
    before = flex_requests(cluster)
    greedy = {"temperature": 0, "ignore_eos": True}
    lines = [line(n, prompt=f"Story {n}:", max_tokens=1 + 150 * (n % 2), **greedy) for n in range(8)]
    batch = await submit(client := openai_of(cluster.url), lines)
    batch = await batch_when(client, batch, lambda batch: batch.request_counts.completed)
    routers = {each["url"]: each for each in cluster.get("/admin/cluster")["routers"]}
    running, other = sorted(cluster.routers, key=active_requests, reverse=True)
    os.kill(routers[running.url]["pid"], signal.SIGKILL)
    client = openai_of(other.url)
    assert (await client.batches.retrieve(batch.id)).request_counts.completed < 8

    outputs, errors = await results_of(client, await batch_when(client, batch, seconds=90))
    lengths = {name: each["response"]["body"]["usage"]["completion_tokens"] for name, each in outputs.items()}
    assert (lengths, errors) == ({each["custom_id"]: each["body"]["max_tokens"] for each in lines}, {})
    cluster.wait_until_whole(settle=True)
    assert flex_requests(cluster) == before + 8
    cluster.wait_until_nothing_is_held()
