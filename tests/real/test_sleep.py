"""A cluster with default placement, whose workers sleep when idle."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness.cluster import baton_up
from harness.requests import complete, random_tokens

IDLE_SECONDS = 3


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    flags = [f"--sleep-idle-seconds={IDLE_SECONDS}", "--dtype=float32", "--max-model-len=2048"]
    flags.append(f"--kv-disk={tmp_path_factory.mktemp('kv')}")
    with baton_up(tmp_path_factory.mktemp("sleep"), *flags) as cluster:
        yield cluster


def states(cluster):
    return {worker["state"] for worker in cluster.workers().values()}


def text_of(cluster):
    return cluster.post(complete()).json()["choices"][0]["text"]


def test_auto_spreads_whole_requests_over_both_roles(cluster):
    with cluster.stream(complete(max_tokens=2000, ignore_eos=True)) as (_, events), ThreadPoolExecutor(6) as pool:
        next(events)
        for _ in range(3):  # the idle worker can fall asleep between the check and the requests
            cluster.wait_until(lambda: states(cluster) == {"ready"} or not text_of(cluster), "both workers are awake")
            bodies = [complete(random_tokens(300), max_tokens=2) for _ in range(6)]
            records = list(map(cluster.record, pool.map(cluster.post, bodies)))
            if all(len(record["scores"]) == 2 for record in records):
                break
    whole = {record["generation_workers"][0] for record in records if record["placement"] == "local"}
    assert whole == {"context-0", "generation-0"}


def test_sleep_gives_back_memory_and_only_a_request_ends_it_with_a_warm_cache(cluster):
    expected, long = text_of(cluster), complete(random_tokens(140))
    long_answer = cluster.post(long).json()["choices"]
    cluster.wait_until(lambda: states(cluster) == {"sleeping"}, "both workers sleep")
    services = [psutil.Process(worker["pid"]) for worker in cluster.workers().values()]
    cluster.wait_until(lambda: not any(map(cluster.engine, cluster.workers())), "the engines have gone", 30)
    assert max(service.memory_info().rss for service in services) < 200 << 20  # the weights alone are 540 MB

    for url in ("/health", "/v1/models", "/metrics", f"{cluster.worker_url('generation-0')}/metrics"):
        assert cluster.http.get(url).status_code == 200
    time.sleep(1)
    assert states(cluster) == {"sleeping"}

    with ThreadPoolExecutor(4) as pool:  # the later ones arrive during the wake-up
        answers = pool.map(lambda delay: time.sleep(delay) or text_of(cluster), (0, 0, 1, 2))
        assert list(answers) == [expected] * 4
    warm = cluster.post(long)
    assert (warm.json()["choices"], cluster.record(warm)["restored_tokens"]) == (long_answer, 128)


def test_requests_race_with_falling_asleep(cluster):
    expected, began = text_of(cluster), cluster.server.log.read_text().count("going to sleep")
    for pause in (IDLE_SECONDS - 0.1, IDLE_SECONDS + 0.1, IDLE_SECONDS + 0.3):
        time.sleep(pause)
        assert text_of(cluster) == expected
    assert cluster.server.log.read_text().count("going to sleep") > began
