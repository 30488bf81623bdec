"""`service_tier` on every route: who gets which tier, the echo, and the series that leave flex work out."""

import asyncio
import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton.client import Client
from harness.scripted import MODEL
from tests.support.stack import PROMPT, completion

CHAT = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 6}
BODIES = {
    "/v1/completions": {"prompt": PROMPT, "max_tokens": 6},
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT,
    "/v1/responses": {"input": "Hi", "max_output_tokens": 6},
}
FLEX = {"service_tier": "flex"}


async def streamed_tiers(front, body, path="/v1/completions", **headers):
    """The tier in each event that describes the whole reply."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    text = (await front.http.post(path, json=body | {"stream": True}, headers=headers)).text
    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
    replies = [each.get("message") or each.get("response") or each for each in events]
    return [reply.get("service_tier") for reply in replies if "model" in reply]


async def test_every_route_echoes_the_tier(front):
    for path, body in BODIES.items():
        for asked, given in (("flex", "flex"), ("auto", "default")):
            reply = await front.http.post(path, json=body | {"service_tier": asked})
            assert (reply.json()["service_tier"], reply.text.count('"service_tier"')) == (given, 1)
            record = await front.http.get(f"/v1/requests/{reply.headers['x-request-id']}")
            assert record.json()["service_tier"] == given
        assert set(await streamed_tiers(front, body | FLEX, path)) == {"flex"}
    assert set(await streamed_tiers(front, completion())) == {None}
    body = completion() | FLEX
    assert await streamed_tiers(front, body, idempotency_key="k") == ["flex"] * 8
    assert await streamed_tiers(front, body, idempotency_key="k", last_event_id="5") == ["flex"] * 3

    def over_grpc():
        with Client(front.grpc_address) as client:
            return [client.complete(PROMPT, **FLEX), *client.stream(PROMPT, **FLEX)]

    assert {reply.service_tier for reply in await asyncio.to_thread(over_grpc)} == {"flex"}


@pytest.mark.parametrize("tier", ["Flex", "", 1, ["flex"]])
async def test_an_unknown_tier_is_refused(front, tier):
    reply = await front.http.post("/v1/completions", json=completion(service_tier=tier))
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "service_tier")


async def test_a_teams_tier_is_its_default_and_its_ceiling(stack, tmp_path):
    (keys := tmp_path / "keys.yaml").write_text("- {name: evals, key: secret, service_tier: Flex}")
    front = await stack.start(keys=str(keys))
    for fields in ({}, {"service_tier": "priority"}):
        reply = await front.http.post("/v1/completions", json=completion(**fields), headers={"x-api-key": "secret"})
        assert reply.json()["service_tier"] == "flex"


async def test_flex_work_counts_in_tokens_but_not_in_latency(stack):
    front = await stack.start(first_token_target=1e-6)
    assert (await front.http.post("/v1/completions", json=completion(**FLEX))).status_code == 200
    families = text_string_to_metric_families((await front.http.get("/metrics")).text)
    counted = {
        each.name for family in families for each in family.samples if each.value and "_created" not in each.name
    }
    assert counted >= {"baton_flex_requests_total", "baton_output_tokens_total", "vllm:generation_tokens_total"}
    assert not {name for name in counted if "_seconds_count" in name}
    assert counted.isdisjoint({"baton_requests_total", "baton_targets_missed_total"})
