"""The Files and Batch APIs, as OpenAI's and Anthropic's SDKs and `baton batch` use them."""

import asyncio
import codecs
import json
import signal
import sys
import time

import anthropic
import openai
import pytest
from anthropic.types.messages import MessageBatchIndividualResponse

from baton.cli.main import parse
from baton.common.errors import StartError
from baton.router.batches import catalog, claims
from harness.scripted import MODEL, expected_tokens
from tests.support.batches import (
    anthropic_of,
    batch_when,
    jsonl,
    line,
    message_results,
    openai_of,
    results_of,
    run_batch,
    submit,
)
from tests.support.stack import Stack, until

pytestmark = pytest.mark.thorough

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": [1500], "max_tokens": 100_000, "ignore_eos": True}
TEAMS = ("one", "two", "pages", "messages", "full", "expiring")


@pytest.fixture(scope="module")
async def served(redis, tmp_path_factory):
    folder = tmp_path_factory.mktemp("batches")
    (folder / "keys.yaml").write_text("".join(f"- {{name: {name}, key: {name}, admin: true}}\n" for name in TEAMS))
    async with Stack(redis.url) as stack:
        limits = {"max_files_size": 1 << 20, "max_body_size": 100_000}
        yield await stack.start(file_store=str(folder), keys=str(folder / "keys.yaml"), **limits)


@pytest.fixture
def client(served):
    return openai_of(served.router.url, "one")


def message_request(custom_id, **params):
    return {"custom_id": custom_id, "params": {"model": MODEL, "max_tokens": 4, "messages": HELLO} | params}


async def test_the_cookbooks_steps_give_each_line_its_own_answer(client):
    prompts = {f"task-{number}": [2000 + number, 1600] for number in range(40)}
    content = jsonl(line(name, prompt=prompt, max_tokens=5, return_token_ids=True) for name, prompt in prompts.items())
    file = await client.files.create(file=("tâches.jsonl", content), purpose="batch")
    assert (file.bytes, file.filename, file.expires_at - file.created_at) == (len(content), "tâches.jsonl", 30 * 86400)
    assert await client.files.wait_for_processing(file.id) == file
    assert (await client.files.content(file.id)).content == content

    batch = await client.batches.create(
        input_file_id=file.id,
        endpoint="/v1/completions",
        completion_window="24h",
        metadata={"job": "nightly"},
        output_expires_after={"anchor": "created_at", "seconds": 3600},
    )
    assert (batch.status, batch.expires_at - batch.created_at) == ("validating", 86400)
    assert (await client.files.delete(file.id)).deleted  # the batch has its own copy
    batch = await batch_when(client, batch)
    assert (batch.status, batch.model, batch.metadata, batch.error_file_id) == (
        "completed",
        MODEL,
        {"job": "nightly"},
        None,
    )
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert (batch.usage.input_tokens, batch.usage.output_tokens, batch.usage.total_tokens) == (80, 200, 280)
    outputs, _ = await results_of(client, batch)
    for name, prompt in prompts.items():
        assert outputs[name]["response"]["body"]["choices"][0]["token_ids"] == expected_tokens(prompt, 5)
    output = await client.files.retrieve(batch.output_file_id)
    assert (output.purpose, output.expires_at - output.created_at) == ("batch_output", 3600)
    record = await client.get(f"/requests/{outputs['task-0']['response']['request_id']}", cast_to=object)
    assert record["service_tier"] == "flex"
    with pytest.raises(openai.ConflictError, match="status 'completed'"):
        await client.batches.cancel(batch.id)


async def test_chats_run_and_responses_are_stored_only_if_asked(client):
    _, chats, _ = await run_batch(client, [line(1, url := "/v1/chat/completions", messages=HELLO, max_tokens=3)], url)
    assert chats["1"]["response"]["body"]["choices"][0]["message"]["content"]
    lines = [
        line(each, url := "/v1/responses", input="Hi", max_output_tokens=3, **each) for each in ({}, {"store": True})
    ]
    _, outputs, _ = await run_batch(client, lines, url)
    unasked, asked = (outputs[each["custom_id"]]["response"]["body"]["id"] for each in lines)
    await client.get(f"/responses/{asked}", cast_to=object)
    with pytest.raises(openai.NotFoundError):
        await client.responses.retrieve(unasked)


async def test_a_bad_line_fails_alone(client):
    lines = [
        line("good"),
        line("model", model="other", prompt="Hi"),
        line("field", prompt="Hi", temperature=-1),
        line("stream", prompt="Hi", stream=True),
        line("url", "/v1/embeddings"),
        line("method") | {"method": "GET"},
        line("body") | {"body": "text"},
        line("large", prompt="a" * 100_000),
        line("") | {"custom_id": 7},
        line("empty cell", prompt=float("nan"), temperature=float("-inf")),
        line("cut emoji", prompt="a\ud83d"),
    ]
    deep = b'{"custom_id": "deep", "body": {"a": %b}}' % (b"[" * 20_000 + b"]" * 20_000)
    batch, outputs, errors = await run_batch(client, jsonl(lines) + deep)
    assert (batch.status, list(outputs)) == ("completed", ["good"])
    statuses = {name: each["response"]["status_code"] for name, each in errors.items() if each["response"]}
    assert statuses == {"model": 404, "field": 400, "stream": 400}
    assert {name: each["error"]["message"] for name, each in errors.items() if each["error"]} == {
        "url": "Line 5 has a url other than the batch's endpoint, /v1/completions.",
        "method": "Line 6 has a method other than POST.",
        "body": "Line 7 needs a body that is a JSON object.",
        "large": "Line 8 is over --max-body-size, 97.7 KB.",
        None: "Line 9 needs a custom_id that is a string of 1 to 512 characters.",
        "empty cell": "Line 10 has NaN, Infinity or half of a surrogate pair.",
        "cut emoji": "Line 11 has NaN, Infinity or half of a surrogate pair.",
        "deep": "Line 12 is nested too deeply.",
    }


@pytest.mark.parametrize(
    ("content", "code", "number"),
    [
        (jsonl([line(1)]) + b"\nnot JSON\n", "invalid_json_line", 3),
        (json.dumps([line(1)]).encode(), "invalid_json_line", 1),
        (json.dumps(line(1), indent=2).encode(), "invalid_json_line", 1),
        (jsonl([line(1)]).decode().encode("utf-16"), "invalid_json_line", 1),
        (jsonl([line(1), line(2), line(1)]), "duplicate_custom_id", 3),
        (b"{}\n" * 50_001, "too_many_tasks", 50_001),
        (b"", "empty_file", None),
    ],
    ids=["text", "array", "indented", "utf-16", "repeated", "long", "empty"],
)
async def test_a_bad_file_fails_the_batch_and_names_the_line(client, content, code, number):
    batch, outputs, errors = await run_batch(client, content)
    assert (batch.status, outputs, errors) == ("failed", {}, {})
    assert [(each.code, each.line) for each in batch.errors.data] == [(code, number)]
    assert batch.failed_at


async def test_a_file_as_windows_saves_it_runs(client):
    first, second = (json.dumps(line(each)).encode() for each in "ab")
    _, outputs, errors = await run_batch(client, codecs.BOM_UTF8 + first + b"\r\n\r\n \r\n" + second)
    assert (sorted(outputs), errors) == (["a", "b"], {})


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"endpoint": "/v1/moderations"}, 400),
        ({"completion_window": "8d"}, 400),
        ({"completion_window": "soon"}, 400),
        ({"metadata": {str(number): "" for number in range(17)}}, 400),
        ({"input_file_id": "file-../../two"}, 404),
    ],
)
async def test_a_bad_call_is_refused(client, fields, status):
    file = await client.files.create(file=b"{}", purpose="batch")
    with pytest.raises(openai.APIStatusError) as raised:
        await client.batches.create(
            **{"input_file_id": file.id, "endpoint": "/v1/completions", "completion_window": "24h"} | fields
        )
    assert raised.value.status_code == status


async def test_a_bad_upload_is_refused_and_a_huge_one_before_its_body(served, client):
    with pytest.raises(openai.BadRequestError, match="purpose"):
        await client.files.create(file=b"{}", purpose="fine-tune")
    with pytest.raises(openai.BadRequestError, match="3600"):
        await client.files.create(file=b"{}", purpose="batch", expires_after={"anchor": "created_at", "seconds": 1})
    for path in ("/v1/files", "/v1/messages/batches"):
        assert (await served.http.post(path, json={}, headers={"x-api-key": "one"})).status_code == 400
        reader, writer = await asyncio.open_connection("127.0.0.1", served.router.settings.port)
        head = f"x-api-key: one\r\ncontent-type: multipart/form-data; boundary=a\r\ncontent-length: {201 << 20}"
        writer.write(f"POST {path} HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert b" 413 " in await reader.readline()
        await reader.readuntil(b"at most 200.0 MB")
        writer.close()


async def test_a_cancelled_batch_keeps_what_is_done(client):
    batch = await submit(client, [line("short"), line("endless", **ENDLESS)])
    await batch_when(client, batch, lambda batch: batch.request_counts.completed)
    assert (await client.batches.cancel(batch.id)).status == "cancelling"
    batch = await batch_when(client, batch)
    outputs, errors = await results_of(client, batch)
    assert (batch.status, list(outputs), errors["endless"]["error"]["code"]) == (
        "cancelled",
        ["short"],
        "batch_cancelled",
    )
    assert (await client.batches.cancel(batch.id)).cancelled_at == batch.cancelled_at


async def test_files_and_batches_are_private_even_from_an_admin(served, client):
    batch, _, _ = await run_batch(client, [line(1)])
    other = openai_of(served.router.url, "two")
    for call in (
        other.files.retrieve(batch.input_file_id),
        other.files.content(batch.output_file_id),
        other.files.delete(batch.output_file_id),
        other.batches.retrieve(batch.id),
        other.batches.cancel(batch.id),
        other.batches.create(input_file_id=batch.input_file_id, endpoint="/v1/completions", completion_window="24h"),
    ):
        with pytest.raises(openai.NotFoundError):
            await call
    assert (await other.files.list()).data == (await other.batches.list()).data == []


async def test_lists_are_paged(served):
    client = openai_of(served.router.url, "pages")
    batches = [(await run_batch(client, [line(1)]))[0] for _ in range(3)]
    assert [each async for each in client.batches.list(limit=2)] == batches[::-1]
    inputs = [batch.input_file_id for batch in batches]
    assert [each.id async for each in client.files.list(limit=2, order="asc", purpose="batch")] == inputs
    assert len([await client.files.delete(each.id) async for each in client.files.list(limit=2)]) == 6
    assert (await client.files.list()).data == []


async def test_a_key_cannot_store_more_than_its_limit(served):
    client = openai_of(served.router.url, "full")
    file = await client.files.create(file=b" " * 1_000_000, purpose="batch")
    with pytest.raises(openai.APIStatusError, match=r"413.*--max-files-size, which is 1.0 MB"):
        await client.files.create(file=b" " * 50_000, purpose="batch")
    assert [each.id async for each in client.files.list()] == [file.id]
    lines = [line("large", prompt=[1500], max_tokens=100, n=100), line("endless", **ENDLESS)]
    batch, outputs, errors = await run_batch(client, lines)
    assert (batch.status, batch.errors.data[0].code, list(outputs)) == ("failed", "storage_full", ["large"])
    assert errors["endless"]["error"]["code"] == "storage_full"
    await client.files.delete(file.id)
    await client.files.create(file=b" " * 50_000, purpose="batch")


async def test_what_has_expired_is_hidden_and_then_deleted(served, monkeypatch):
    client = openai_of(served.router.url, "expiring")
    batch, _, _ = await run_batch(client, [line(1)], output_expires_after={"anchor": "created_at", "seconds": 3600})
    monkeypatch.setattr(catalog, "time", type("Later", (), {"time": lambda: time.time() + 3601}))
    assert [each.id async for each in client.files.list()] == [batch.input_file_id]
    with pytest.raises(openai.NotFoundError):
        await client.batches.retrieve(batch.id)
    await served.router.batches.sweep()
    stored = [each["path"] async for each in served.router.batches.storage.listed("callers")]
    counts = [sum(id in path for path in stored) for id in (batch.input_file_id, batch.output_file_id, batch.id)]
    assert counts == [2, 0, 0]


async def test_message_batches(served):
    client = anthropic_of(served.router.url, "messages")
    batches = client.messages.batches
    requests = [message_request("good"), message_request("bad", max_tokens=-1), message_request("model", model="other")]
    first = await batches.create(requests=requests)
    assert (first.processing_status, first.request_counts.processing, first.results_url) == ("in_progress", 3, None)
    results = await message_results(client, first)
    assert results["good"].message.usage.output_tokens == 4
    assert [results[each].error.error.type for each in ("bad", "model")] == ["invalid_request_error", "not_found_error"]
    MessageBatchIndividualResponse.model_validate({"custom_id": "bad", "result": results["bad"].to_dict()})
    counts = (await batches.retrieve(first.id)).request_counts
    assert counts.to_dict() == {"processing": 0, "succeeded": 1, "errored": 2, "canceled": 0, "expired": 0}

    second, third = [await batches.create(requests=[message_request("a", max_tokens=100_000)]) for _ in range(2)]
    with pytest.raises(anthropic.BadRequestError, match="cancel it first"):
        await batches.delete(second.id)
    for batch in (second, third):
        assert (await batches.cancel(batch.id)).processing_status == "canceling"
        assert (await message_results(client, batch))["a"].type == "canceled"
    assert [each.id async for each in batches.list(limit=2)] == [third.id, second.id, first.id]
    assert [each.id async for each in batches.list(limit=1, before_id=first.id)] == [second.id, third.id]
    assert [each.id for each in (await batches.list(before_id=first.id)).data] == [third.id, second.id]
    assert (await openai_of(served.router.url, "messages").files.list()).data == []
    assert (await batches.delete(first.id)).type == "message_batch_deleted"
    with pytest.raises(anthropic.NotFoundError):
        await batches.retrieve(first.id)
    with pytest.raises(anthropic.BadRequestError, match=r"requests\.1: an earlier request has the custom_id 'a'"):
        await batches.create(requests=[message_request("a")] * 2)


async def test_a_router_without_a_file_store_says_so(front):
    reply = await front.http.get("/v1/batches")
    assert (reply.status_code, reply.headers["x-should-retry"]) == (501, "false")
    assert "--file-store" in reply.text


async def test_a_router_that_restarts_goes_on_from_the_first_format_at_once(stack, tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "LEASE_SECONDS", 3600)
    file, id, content = f"file-{1:030}", f"batch_{2:030}", jsonl([line("done"), line("left")]).decode()
    first = {"type": "batch", "id": id, "owner": "anyone", "credential": "c", "endpoint": "/v1/completions"}
    first |= {"input_file_id": file, "input_bytes": len(content), "completion_window": "24h"}
    first |= {"created_at": time.time(), "expires_at": time.time() + 86400, "output_seconds": 3600}
    later = first | {"number": 1, "router": "restarted", "claim": "1", "status": "in_progress", "total": 2}
    later |= {"entered_at": {"in_progress": 1.5}, "counts": {"succeeded": 1}, "tokens": {"output": 100}}
    answer = '{"id":"1","custom_id":"done","response":"as it was stored"}\n'
    used = {"day": time.strftime("%Y-%m-%d", time.gmtime()), "caller": "anyone", "team": "anyone", "model": MODEL}
    used |= {"model_version": "", "service_tier": "flex", "requests": 1, "output_tokens": 100}
    record = {"type": "file", "id": file, "owner": "anyone", "filename": "a.jsonl", "purpose": "batch"}
    entry = {"batch": later, "numbers": [1], "usage": [used], "output_bytes": len(answer)}
    for name, text in {
        f"callers/anyone/records/{file}": json.dumps(record | {"size": 2, "created_at": 1.5, "kept_until": 9e9}),
        f"callers/anyone/contents/{file}": "{}",
        f"callers/anyone/records/{id}": json.dumps(first),
        f"leases/{id}": json.dumps(later),
        f"work/{id}/input": content,
        f"work/{id}/log/0": json.dumps({"batch": first, "numbers": [], "usage": [], "output_bytes": 0}) + "\n",
        f"work/{id}/log/1": f"{json.dumps(entry)}\n{answer}",
    }.items():
        path = tmp_path / "baton-files-v1" / stack._shared["cluster"] / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    front = await stack.start(file_store=str(tmp_path), id="restarted")
    client = openai_of(front.router.url)
    assert ((await client.files.retrieve(file)).filename, (await client.files.content(file)).text) == ("a.jsonl", "{}")
    batch = await batch_when(client, await client.batches.retrieve(id))
    outputs, _ = await results_of(client, batch)
    assert (outputs["done"]["response"], outputs["left"]["response"]["status_code"]) == ("as it was stored", 200)
    rows = (await front.http.get("/v1/usage?group_by=team")).json()["data"]
    assert batch.usage.output_tokens == rows[0]["output_tokens"] == 104


async def test_the_command_picks_up_after_ctrl_c_and_writes_in_the_files_order(served, tmp_path, capsys):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(jsonl([line("bad", "/other"), line("endless", **ENDLESS), *map(line, range(20))]))
    arguments = ["batch", str(source), "-o", str(output), "--url", served.router.url, "--api-key", "two"]
    command = await asyncio.create_subprocess_exec(sys.executable, "-m", "baton.cli", *arguments, stderr=-1)
    await until(lambda: any(sum(each.counts.values()) == 21 for each in served.router.batches.claims.batches))
    command.send_signal(signal.SIGINT)
    assert b"Run the same command to pick it up" in (await command.communicate())[1]
    status = parse(["status", "--url", served.router.url, "--api-key", "two"])
    await asyncio.to_thread(status.run, status)
    assert "1 batch, with 1 of 22 lines to go" in capsys.readouterr().out
    assert f'baton_batch_backlog_lines{{model="{MODEL}"}} 1.0' in (await served.http.get("/metrics")).text

    args = parse([*arguments, "--cancel"])
    assert await asyncio.to_thread(args.run, args) == 1
    assert "Batch cancelled: 20 succeeded, 2 failed" in capsys.readouterr().out
    ids = [json.loads(each)["custom_id"] for each in output.read_text().splitlines()]
    assert ids == ["bad", "endless", *map(str, range(20))]
    assert sorted(tmp_path.iterdir()) == [source, output]
    assert (await openai_of(served.router.url, "two").files.list()).data == []

    source.write_bytes(jsonl([line(1)]) + b"oops")
    with pytest.raises(StartError, match="Line 2 is not a JSON object"):
        await asyncio.to_thread(args.run, parse(arguments))


@pytest.mark.parametrize(("key", "reason"), [("wrong", "401: the API key"), ("two", "413: .*--max-files-size")])
async def test_the_command_says_why_a_large_upload_is_refused(served, tmp_path, key, reason):
    (source := tmp_path / "in.jsonl").write_bytes(b" " * (30 << 20))
    args = parse(["batch", str(source), "-o", str(tmp_path / "out"), "--url", served.router.url, "--api-key", key])
    with pytest.raises(StartError, match=reason):
        await asyncio.to_thread(args.run, args)
