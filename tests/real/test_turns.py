"""A `baton up` with three models, of which two may be awake, and a router whose model has no worker."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.common.network import free_ports
from harness.cluster import Api, baton_up
from harness.programs import serving
from harness.requests import complete
from tests.support.tiny_models import build_model

NAMES = ("a", "b", "c")


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("turns")


@pytest.fixture(scope="module")
def cluster(folder, data_dir):
    first, *others = (f"{build_model('dense', folder / name)} --served-model-name={name}" for name in NAMES)
    flags = [*first.split(), "--context=0", "--max-awake-models=2", "--add-model", *others]
    with baton_up(folder, *flags, data_dir=data_dir) as cluster:
        yield cluster


def text_of(cluster, model):
    return cluster.post(complete(model=model, ignore_eos=True)).json()["choices"][0]["text"]


def awake(cluster):
    return {worker["model"] for worker in cluster.workers().values() if worker["state"] != "sleeping"}


def test_the_least_recently_used_model_sleeps_to_make_room(cluster, data_dir):
    newer, older = sorted(awake(cluster))
    (asleep,) = set(NAMES) - {newer, older}
    kept = list((data_dir / "calibration").iterdir())
    assert len(kept) == len(NAMES)
    for file in kept:
        file.write_text("{")

    assert text_of(cluster, older) == text_of(cluster, newer) == text_of(cluster, asleep)
    assert awake(cluster) == {newer, asleep}
    assert sum(map(bool, map(cluster.engine, cluster.workers()))) == 2
    assert sum(file.read_text() != "{" for file in kept) == 1  # the model that woke has calibrated anew


def test_busy_models_take_turns_and_no_request_fails(cluster):
    first, second = awake(cluster)
    (asleep,) = set(NAMES) - {first, second}
    expected, has_had_a_turn = text_of(cluster, first), threading.Event()

    def keep_busy(model):
        answers = [text_of(cluster, model)]
        while not has_had_a_turn.is_set():
            answers.append(text_of(cluster, model))
        return set(answers)

    before = cluster.server.log.read_text().count("going to sleep")
    with ThreadPoolExecutor(2) as pool:
        busy = pool.map(keep_busy, (first, second))
        try:
            assert {text_of(cluster, asleep) for _ in range(10)} == {expected}
        finally:
            has_had_a_turn.set()
        assert list(busy) == [{expected}] * 2
    assert 1 <= cluster.server.log.read_text().count("going to sleep") - before <= 3


def test_a_request_waits_for_the_first_worker_of_an_awaited_model(cluster, folder):
    expected, (port, grpc_port, *ports) = text_of(cluster, min(awake(cluster))), free_ports(5)
    flags = [f"--port={port}", f"--grpc-port={grpc_port}", f"--workers=127.0.0.1:{ports[0]}", "--no-worker-seconds=1"]
    flags += ["--await-model", folder / "a", f"{folder / 'b'} --served-model-name=b"]
    router = Api(f"http://127.0.0.1:{port}")
    with (
        serving(folder / "router.log", "baton", "router", folder / "a", *flags) as server,
        ThreadPoolExecutor() as pool,
    ):
        server.wait_until(router.is_healthy, "the router is ready")
        answer = pool.submit(text_of, router, "b")
        queued = 'baton_model_queued_requests{model="b"} 1'
        server.wait_until(lambda: queued in router.http.get("/metrics").text, "the request waits")
        flags = [f"--{name}={port}" for name, port in zip(("port", "http-port", "kv-port"), ports, strict=True)]
        with serving(folder / "worker.log", "baton", "generation", folder / "b", "--served-model-name=b", *flags):
            assert answer.result(120) == expected
