"""One `baton up` with a chat model, an embedder and a reranker, which gains and loses more as it runs."""

import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from baton.client import Client
from harness.cluster import MODEL, baton_up
from harness.programs import ENVIRONMENT, ROOT, ProgramFailed, run
from harness.requests import chat, complete, random_tokens
from tests.support.reference import vllm_serve

EMBEDDER, RERANKER, SMALL = "intfloat/e5-small-v2", "cross-encoder/ms-marco-MiniLM-L6-v2", "distilbert/distilgpt2"
TEXTS = ["Paris is the capital of France.", "Ünïcödé, and 漢字.", "word " * 300, ""]
PAIRS = {"query": "What is the capital of France?", "documents": TEXTS[:3]}
CALLS = {
    EMBEDDER: [
        ("/v1/embeddings", {"input": TEXTS}),
        ("/v1/embeddings", {"input": [[101, 7592, 102]], "use_activation": False}),
        ("/v1/embeddings", {"input": "word " * 900, "truncate_prompt_tokens": 20}),
        ("/v2/embed", {"texts": TEXTS[:2], "embedding_types": ["float"]}),
        ("/pooling", {"input": TEXTS[:2]}),
        ("/v1/rerank", PAIRS),
        ("/v1/embeddings", {"input": "word " * 900}),
    ],
    RERANKER: [
        ("/rerank", PAIRS | {"top_n": 2}),
        ("/v2/rerank", PAIRS),
        ("/score", {"text_1": PAIRS["query"], "text_2": TEXTS[:3]}),
        ("/classify", {"input": TEXTS[:2]}),
        ("/score", {"text_1": ["a", "b"], "text_2": TEXTS[:3]}),
    ],
}
KEYS = """
- {name: app, key: key-of-app, admin: true}
- {name: trial, key: key-of-trial, tokens_per_minute: 100}
- {name: brief, key: key-of-brief, tokens_per_minute: 60, requests_per_minute: 2, concurrent_requests: 1}
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("application")
    (folder / "keys.yaml").write_text(KEYS)
    flags = ["--context=0", "--dtype=float32", "--max-model-len=2048", f"--keys={folder / 'keys.yaml'}"]
    flags += ["--add-model", f"{EMBEDDER} --dtype float32 --generation 2", "--add-model", f"{RERANKER} --dtype float32"]
    with baton_up(folder, *flags, http={"headers": {"Authorization": "Bearer key-of-app"}}) as cluster:
        yield cluster


def baton(cluster, *arguments):
    return run("baton", *arguments, env=ENVIRONMENT | {"BATON_URL": cluster.url, "BATON_API_KEY": "key-of-app"})


def comparable(value):
    if isinstance(value, dict):
        return {name: comparable(part) for name, part in value.items() if name not in ("id", "created")}
    if isinstance(value, list):
        return list(map(comparable, value))
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


def test_the_example_embeds_reranks_and_answers(cluster):
    variables = ENVIRONMENT | {"BATON_URL": cluster.url, "BATON_API_KEY": "key-of-app"}
    printed = run(sys.executable, ROOT / "examples/search_and_answer.py", env=variables)
    assert re.search(r"Source: On Saturdays the library closes at four\.\nAnswer: \w", printed)
    status = baton(cluster, "status")
    assert all(model in status for model in (MODEL, RERANKER, "ms-marco-MiniLM-L6-v2-generation-0"))


@pytest.mark.parametrize("model", CALLS)
def test_results_and_errors_are_those_of_vllm_serve(cluster, tmp_path, model):
    with vllm_serve(tmp_path, model, "--dtype=float32") as vllm:
        for path, body in CALLS[model]:
            ours, theirs = (api.http.post(path, json=body | {"model": model}) for api in (cluster, vllm))
            assert ours.status_code == theirs.status_code, (path, ours.text)
            ours = ours.json()
            assert {name: ours[name] for name in ours.keys() - {"id", "created"}} == comparable(theirs.json()), path
    assert theirs.status_code == 400


def test_grpc_embeds_and_reranks_and_a_limit_counts_real_tokens(cluster):
    with Client(cluster.grpc_address, api_key="key-of-app") as client:
        (embedding,) = client.embed(TEXTS[0]).embeddings
        assert (len(embedding.values), np.linalg.norm(embedding.values)) == (384, pytest.approx(1))
        assert client.rerank(PAIRS["query"], TEXTS[2::-1], model=RERANKER).results[0].index == 2
    trial = {"json": {"input": "word " * 78}, "headers": {"Authorization": "Bearer key-of-trial"}}
    first, second = (cluster.http.post("/v1/embeddings", **trial) for _ in range(2))
    assert (first.headers["x-ratelimit-remaining-tokens"], second.status_code) == ("20", 429)


def test_a_query_passes_flex_embeddings_which_keep_their_values(cluster):
    texts = [f"{number} " + "word " * 300 for number in range(24)]
    with Client(cluster.grpc_address, api_key="key-of-app") as client, ThreadPoolExecutor() as pool:
        flex = pool.submit(client.embed, texts, service_tier="flex")
        cluster.wait_until(lambda: any(each["waiting"] for each in cluster.workers().values()), "flex work waits")
        (query,) = client.embed(texts[-1]).embeddings
        assert not flex.done()
        assert flex.result().service_tier == "flex"
        assert list(flex.result().embeddings[-1].values) == pytest.approx(list(query.values), abs=1e-4)


def test_a_chat_gets_no_more_than_its_teams_limits(cluster):
    def ask(**fields):
        body = chat("Hello", **{"max_tokens": None, "n": 2, "temperature": 1, "ignore_eos": True} | fields)
        return cluster.http.post("/v1/chat/completions", json=body, headers={"Authorization": "Bearer key-of-brief"})

    too_large, open_ended, third = ask(max_tokens=30), ask(), ask()
    assert (too_large.status_code, too_large.headers["x-should-retry"]) == (429, "false")
    assert open_ended.json()["usage"]["total_tokens"] in (59, 60)
    assert (third.status_code, third.headers["x-ratelimit-remaining-requests"]) == (429, "0")


def test_vllms_series_about_requests_are_on_the_router_alone(cluster):
    def total(name):
        return sum(cluster.metrics(worker).get(name, 0) for worker in (None, *cluster.workers()))

    names = ("vllm:request_success_total", "vllm:prompt_tokens_total", "vllm:time_to_first_token_seconds_count")
    before = list(map(total, names))
    cluster.post(complete(random_tokens(30)))
    assert [total(name) - earlier for name, earlier in zip(names, before, strict=True)] == [1, 30, 1]


def test_a_batch_is_spread_returns_in_order_and_outlives_a_worker(cluster):
    texts = [f"Note number {index} is about {'this and that, ' * 20}" for index in range(160)]
    alone = [cluster.http.post("/v1/embeddings", json={"input": text}).json()["data"][0] for text in texts[::16]]
    embedders = [name for name, worker in cluster.workers().items() if worker["model"] == EMBEDDER]

    with ThreadPoolExecutor(1) as pool:
        batch = pool.submit(cluster.http.post, "/v1/embeddings", json={"input": texts})
        cluster.wait_until(
            lambda: all(cluster.workers()[name]["reserved_streams"] for name in embedders), "both work", 30
        )
        cluster.signal(embedders[0], signal.SIGKILL)
        cluster.post(complete())
    data = batch.result().json()["data"]
    assert np.allclose([each["embedding"] for each in data[::16]], [each["embedding"] for each in alone], atol=1e-4)
    assert {each["worker"] for each in cluster.get("/admin/cluster")["routers"][0]["recoveries"]} == {embedders[0]}


def test_a_running_cluster_gains_a_model_which_sleeps_and_wakes_and_loses_it(cluster):
    router = cluster.get("/admin/cluster")["routers"][0]["pid"]
    assert "e5-small-v2-generation-1" not in baton(cluster, "scale", EMBEDDER, "--generation=1")
    with pytest.raises(ProgramFailed, match="no model is named 'other'"):
        baton(cluster, "scale", "other", "--generation=1")

    baton(cluster, "scale", "--add-model", f"{SMALL} --served-model-name small --dtype float32 --sleep-idle-seconds 3")
    body = complete("The capital of France is", model="small")
    cluster.wait_until(lambda: cluster.http.post("/v1/completions", json=body).is_success, "the router serves it", 60)
    answer = cluster.post(body).json()["choices"]
    assert answer != cluster.post(body | {"model": MODEL}).json()["choices"]

    worker = psutil.Process(cluster.workers()["distilgpt2-generation-0"]["pid"])
    cluster.wait_until(lambda: not cluster.engine("distilgpt2-generation-0"), "its engine has gone", 30)
    assert cluster.post(body).json()["choices"] == answer

    assert "distilgpt2" not in baton(cluster, "scale", SMALL, "--generation=0")
    assert not worker.is_running()
    assert cluster.get("/admin/cluster")["routers"][0]["pid"] == router
