"""Cores that idle engines lend to a busy one."""

from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest

from harness.requests import complete, random_tokens


def test_a_lone_prompt_runs_on_borrowed_cores_and_gets_the_same_answer(cluster):
    body = complete(random_tokens(400), max_tokens=4, logprobs=1)
    engines = [cluster.engine(worker) for worker in cluster.workers()]
    with ThreadPoolExecutor() as threads:
        lone, most_cores = threads.submit(cluster.post, body | {"cache_salt": "alone"}), 0
        while not wait([lone], 0.01).done:
            running = (engine for engine in engines if engine.status() == "running")
            most_cores = max([most_cores, *(len(engine.cpu_affinity()) for engine in running)])
        workers = (psutil.Process(worker["pid"]) for worker in cluster.workers().values())
        own_cores = max(len(worker.environ()["BATON_CPUS"].split(",")) for worker in workers)
        assert most_cores > own_cores
        # With every engine busy, there is nothing to borrow.
        crowd = threads.map(lambda salt: cluster.post(body | {"cache_salt": salt}), cluster.workers())
        expected = lone.result().json()["choices"][0]["logprobs"]
        for logprobs in (reply.json()["choices"][0]["logprobs"] for reply in crowd):
            assert logprobs["tokens"] == expected["tokens"]
            assert logprobs["token_logprobs"] == pytest.approx(expected["token_logprobs"], abs=1e-3)
