"""What only GPUs and groups of ranks would show: the order of a step's stores, a dead rank, and the seeds."""

from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.worker import OffloadingConnectorWorker
from vllm.v1.kv_offload.base import GPULoadStoreSpec
from vllm.v1.worker.gpu_worker import Worker

from baton.common.settings import WorkerSettings
from baton.engine.config import sampling_seed
from baton.engine.model import worker as model_worker
from tests.support.step_bench import Bench


def test_a_store_ends_before_the_v2_runner_writes_to_its_freed_block():
    cache, submitted, stored = {7: "the old request's"}, {}, {}
    connector = object.__new__(OffloadingConnectorWorker)
    connector._unsubmitted_store_jobs = [(1, GPULoadStoreSpec([7], [1], [0]), None)]
    connector.worker = SimpleNamespace(  # as late as a copy may be
        submit_store=lambda job, blocks, rows: submitted.setdefault(job, blocks) is blocks,
        wait=lambda jobs: [stored.setdefault(job, cache[submitted[job].block_ids[0]]) for job in jobs],
    )

    def as_the_runner_does(worker, step):
        cache[7] = "zeros"
        connector.handle_preemptions(step.kv_connector_metadata)

    worker = object.__new__(model_worker.ContinuingWorker)
    with (
        patch.object(Worker, "execute_model", as_the_runner_does),
        patch.object(model_worker, "get_kv_transfer_group", lambda: connector),
    ):
        worker.execute_model(Mock(kv_connector_metadata=SimpleNamespace(jobs_to_flush={1}, store_jobs={})))
    assert stored == {1: "the old request's"}


def test_an_idle_engine_ends_when_a_rank_dies():
    bench = Bench()
    waits = iter([lambda: None, bench.model.lose_a_rank])
    bench.receive_all = lambda seconds: next(waits)() or ()
    with pytest.raises(RuntimeError, match="ranks has died"):
        bench._loop.run()


def test_no_two_workers_draw_alike_and_only_a_given_seed_repeats():
    def seeds(*flags):
        return [sampling_seed(WorkerSettings(id=name, vllm_args=flags), 0) for name in ("context-0", "generation-0")]

    assert seeds("--seed=0") == seeds("--seed", "0")
    assert len({*seeds("--seed=0"), *seeds(), *seeds()}) == 6
