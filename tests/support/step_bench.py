"""Baton's loop, jobs, scheduler and connector in vLLM's real engine core, stepped by hand over a made-up model."""

import copy
import functools
import os
import tempfile
import time
import uuid
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import numpy as np

from baton.common.settings import WorkerSettings
from baton.engine.config import engine_config
from baton.engine.core import BatonCore
from baton.engine.kv.connector_config import transfer_config
from baton.engine.kv.identity import KvIdentity
from baton.engine.loop import EngineLoop
from baton.scheduling.cache_shape import CacheShape
from baton.scheduling.cost import CostModel
from baton.scheduling.prefix_index import PrefixIndex
from baton.v1 import types_pb2 as pb
from baton.v1.engine_pb2 import EngineCommand, EngineEvent, Lease, Submit
from baton.vllm_forms.arguments import parse_vllm_arguments
from tests.support.made_up_model import BLOCK, FULL, SLIDING, STATE, MadeUpModel
from tests.support.tiny_models import build_model

LAYERS = {"dense": [FULL], "window": [SLIDING, SLIDING, FULL], "only window": [SLIDING], "state": [STATE, STATE, FULL]}
NGRAM = '--speculative-config={"method": "ngram", "num_speculative_tokens": 3}'
# With these a step carries 26 tokens of prefill beside streams, which is less than a block, and 200 without.
_COST, _GAP_TARGET = CostModel(step=0.002, prefill_token=0.001), 0.0401
_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def model_folder() -> str:
    return str(build_model("dense", Path(_FOLDER.name)))


def settings_for(*flags: str) -> WorkerSettings:
    common = (f"--block-size={BLOCK}", "--max-model-len=600", "--max-num-seqs=16", "--dtype=float32")
    return WorkerSettings(model=model_folder(), vllm_args=(*common, *flags))


@functools.cache
def config_for(*flags: str):
    with patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"):
        return engine_config(settings_for(*flags))


def log_of(prompt, max_tokens=4, n=1, earlier=None, **sampling) -> pb.TokenLog:
    choices = [pb.Choice(index=index, output_token_ids=earlier[index] if earlier else ()) for index in range(n)]
    return pb.TokenLog(prompt_token_ids=prompt, choices=choices, max_tokens=max_tokens, params={"sampling": sampling})


class Bench:
    def __init__(self, layers="dense", mode="plain", blocks=400, flags=(), weights="made up", **tiers) -> None:
        """`mode` is "plain", "async" or "ngram". `tiers` are a worker's settings."""
        config = copy.deepcopy(config_for(*flags, *[NGRAM] * (mode == "ngram")))
        config.kv_transfer_config = transfer_config(WorkerSettings(**tiers), dynamic_cache=True)
        config.cache_config.num_gpu_blocks_override = blocks
        if mode == "async":
            config.scheduler_config.async_scheduling = True
            config.scheduler_config.scheduler_cls = "baton.engine.stepping.scheduler.AsyncBatonScheduler"
        if layers == "state":
            config.cache_config.mamba_cache_mode, config.cache_config.mamba_block_size = "align", BLOCK
        self.model = MadeUpModel(config, LAYERS[layers], weights)
        identity = KvIdentity(parse_vllm_arguments(settings_for(*flags)), {})
        # Both would change the whole test process.
        with patch("vllm.v1.engine.core.enable_envs_cache"), patch("vllm.v1.engine.core.freeze_gc_heap"):
            self.core = BatonCore(config, lambda config: self.model, identity, log_stats=True)
        self.scheduler = self.core.scheduler
        if tiers:
            self.model.ram = np.asarray(self.scheduler.tiers._ram.get_kv_memoryview()).view(np.uint8)
        fit = self.scheduler.fit
        fit.model, fit.refit, fit.add_step = _COST, lambda: None, lambda work, seconds: None
        self.outputs: defaultdict[str, list[pb.Output]] = defaultdict(list)
        self.handles: dict[str, bytes] = {}
        self.index, self.tier_index = PrefixIndex(), PrefixIndex()
        self._results = {}
        self._loop = EngineLoop(self.core, WorkerSettings(gap_target=_GAP_TARGET), self)
        self.step()

    def send(self, message: bytes) -> None:
        """As the engine's channel."""
        event = EngineEvent.FromString(message)
        if event.HasField("info"):
            self.info, self.shape = event.info, CacheShape.of(event.info)
        self.stats = event.stats
        self.handles |= event.held
        self._results |= {result.call_id: result for result in event.results}
        for index, events in ((self.index, event.cache_events), (self.tier_index, event.tier_events)):
            index.remove(0, events.removed)
            index.store(0, events.stored)
        for output in event.outputs:
            self.outputs[output.job_id].append(output)

    def obey(self, **command) -> None:
        self._loop.obey(EngineCommand(**command))

    def submit(self, log: pb.TokenLog, hold=False, handle=b"", lease_seconds=100.0, **fields) -> str:
        job = pb.Job(job_id=uuid.uuid4().hex, log=log, **fields)
        lease = Lease(valid_until=time.monotonic() + lease_seconds)
        self.obey(submit=Submit(job=job, hold=hold, handle=handle, lease=lease))
        return job.job_id

    def start(self, log: pb.TokenLog, **fields) -> str:
        """Without loading its adapter, for which the made-up model has no use."""
        job = pb.Job(job_id=uuid.uuid4().hex, log=log, **fields)
        self._loop._jobs.start(Submit(job=job), "")
        return job.job_id

    def pin(self, log: pb.TokenLog, running_job_id: str = "") -> tuple[str, pb.KvHandle]:
        job, call_id = pb.Job(job_id=uuid.uuid4().hex, log=log), len(self._results)
        self.obey(call={"call_id": call_id, "pin": {"job": job, "running_job_id": running_job_id}})
        self.step(2)
        assert not self._results[call_id].error
        return job.job_id, pb.KvHandle.FromString(self._results[call_id].value)

    def step(self, count: int = 1) -> None:
        for _ in range(count):
            self._loop.step()

    def finish(self, wait_for_disk=True) -> None:
        deadline = time.monotonic() + 20
        while time.monotonic() < deadline:
            self.step()
            is_busy = self.scheduler.has_unfinished_requests() or (wait_for_disk and self._has_unwritten())
            if self._loop.idle_seconds() and not is_busy:
                return
        raise AssertionError("the engine does not finish its jobs")

    def _has_unwritten(self) -> bool:
        return self.scheduler.connector.has_pending_push_work()

    def run(self, log: pb.TokenLog, **options) -> str:
        job_id = self.submit(log, **options)
        self.finish()
        return job_id

    def tokens(self, job_id: str, choice: int = 0) -> list[int]:
        assert not any(output.HasField("failure") for output in self.outputs[job_id]), self.outputs[job_id]
        return [token for output in self.outputs[job_id] if output.choice == choice for token in output.token_ids]

    def usage(self, job_id: str) -> pb.Usage:
        return next(output.usage for output in self.outputs[job_id] if output.HasField("usage"))

    def assert_empty(self) -> None:
        self.step(4)
        assert (self.stats.kv_used_tokens, self.stats.kv_held_tokens, self.scheduler.requests) == (0, 0, {})
