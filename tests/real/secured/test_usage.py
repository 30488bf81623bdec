"""The ledger, the log and `baton usage` against what real replies say, through two router processes."""

import csv
import json
import time

from baton.state.usage import COUNTS
from harness.cluster import MODEL
from harness.programs import ENVIRONMENT, run
from harness.requests import chat, complete, random_tokens

BOB = {"Authorization": "Bearer key-of-bob"}


def test_the_ledger_and_the_log_have_the_replies_numbers(cluster, handing_off, authority):
    def bobs_totals():
        rows = cluster.http.get("/v1/usage", headers=BOB).json()["data"]
        return [sum(row[name] for row in rows) for name in COUNTS]

    def logged(reply):
        lines = (json.loads(each) for each in cluster.server.log.read_text().splitlines() if '"outcome"' in each)
        return [
            [each[name] for name in COUNTS] for each in lines if each["request_id"] == reply.headers["X-Request-Id"]
        ]

    def told(reply):
        usage = reply.json()["usage"]
        return [1, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], usage["completion_tokens"]]

    cluster.wait_until_nothing_is_held()
    time.sleep(0.2)  # until every router has written what earlier tests used
    before, prompt = bobs_totals(), random_tokens(200, 77)
    bodies = complete(prompt), complete(prompt, n=3, temperature=1), chat("Hi", model="first", service_tier="flex")
    replies = [cluster.post(body, **BOB) for body in bodies]
    expected = [*map(told, replies), told(handing_off.post(complete(prompt), **BOB))]
    assert expected[1][2] and expected[3][2], "the prompt was cached"

    resumable = complete(random_tokens(40, 78), max_tokens=60, ignore_eos=True)
    with handing_off.stream(resumable, **BOB, **{"Idempotency-Key": "usage"}) as (_, events):
        seen = [next(events) for _ in range(3)]
    with cluster.stream(resumable, **BOB, **{"Idempotency-Key": "usage", "Last-Event-ID": seen[-1].id}) as (_, events):
        assert list(events)
    expected.append([1, 40, 0, 60])

    with cluster.stream(complete(random_tokens(10, 79), max_tokens=2000, ignore_eos=True), **BOB) as (left, events):
        next(events)
    cluster.wait_until(lambda: logged(left), "the cancel is logged", 10)
    expected += logged(left)
    assert expected[-1][:3] == [1, 10, 0] and 0 < expected[-1][3] < 2000

    totals = [sum(column) for column in zip(before, *expected, strict=True)]
    cluster.wait_until(lambda: bobs_totals() == totals, "the ledger has every reply's numbers", 5)
    assert [logged(reply) for reply in replies] == [[told(reply)] for reply in replies]

    with authority.cert_pem.tempfile() as certificate:
        flags = f"--url={cluster.url}", "--api-key=key-of-root", "--team=api-key-2", "--csv"
        rows = list(
            csv.DictReader(run("baton", "usage", *flags, env=ENVIRONMENT | {"SSL_CERT_FILE": certificate}).splitlines())
        )
    assert {(row["model"], row["service_tier"]) for row in rows} == {(MODEL, "default"), (MODEL, "flex")}
    assert [sum(int(row[name]) for row in rows) for name in COUNTS] == totals
