"""Runs a few steps of known shapes at start, which warms the engine and gives the cost model its first fit."""

import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import torch
from vllm import PoolingParams, SamplingParams
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.engine import EngineCoreRequest

from baton.common.versions import versions
from baton.engine.core import BatonCore
from baton.engine.jobs.choices import EARLIER_TOKENS, ChoiceState
from baton.engine.jobs.continuation import continue_log
from baton.engine.stepping.kept_steps import KeptSteps
from baton.scheduling.fit import CostFit

_LONG_STEP_SECONDS = 0.15


def runs_model_in_this_thread(config: VllmConfig) -> bool:
    parallel = config.parallel_config
    is_one_process = parallel.distributed_executor_backend == "uni" and parallel.data_parallel_size == 1
    return bool(config.device_config.device_type == "cpu" and is_one_process)


def calibrate(core: BatonCore, folder: str | None = None, flags: Sequence[str] = ()) -> None:
    """Other services start on the same cores. So if this thread runs the model, steps are timed in its CPU time.

    `folder` keeps the times for the next engine with the same model, `flags` and devices.
    """
    config, clock = core.vllm_config, core.scheduler.step_clock
    if runs_model_in_this_thread(config):
        clock.go_by(time.thread_time)
    if core.group:
        core.collective_rpc("prepare_dummy_runs")
        core.execute_dummy_batch()  # its first use may compile too
    if config.model_config.runner_type == "pooling":
        _calibrate_pooler(core)
    elif folder and config.parallel_config.data_parallel_size == 1:  # the ranks of a group must all run the same steps
        _calibrate_generator(core, KeptSteps(folder, _what_speed_depends_on(config, flags)))
    else:
        _calibrate_generator(core, KeptSteps(None, None))
    clock.go_by(time.monotonic)


def _what_speed_depends_on(config: VllmConfig, flags: Sequence[str]) -> list[object]:
    model = config.model_config
    devices = torch.get_num_threads() if current_platform.is_cpu() else current_platform.get_device_name(0)
    software = [versions().baton, versions().vllm, str(torch.__version__), torch.backends.cpu.get_cpu_capability()]
    return [model.model, model.hf_config.to_json_string(), str(model.dtype), flags, devices, software]


def _calibrate_generator(core: BatonCore, kept: KeptSteps) -> None:
    """The first steps run at every start. They warm the engine, and show that vLLM calls Baton's hooks."""
    scheduler = core.scheduler
    # What compiles at its first use must do so now, for one stream and for several: later it would look like a hang.
    options = {"temperature": 1, "top_p": 0.9, "presence_penalty": 0.1, "logprobs": 1}
    for streams in (1, 2):
        _run(core, streams, prompt_tokens=4, output_tokens=2, **options)
    _run(core, streams=1, prompt_tokens=8, output_tokens=3)
    probe_seconds = min(seconds for _, seconds in scheduler.fit.steps)
    scheduler.fit = CostFit()  # first calls pay for lazy set-up
    if steps := kept.read(probe_seconds):
        for work, seconds in steps:
            scheduler.fit.add_step(work, seconds)
    else:
        _try_longer_prompts(core, lambda tokens: _run(core, 1, tokens, 1))
        _run(core, streams=min(8, scheduler.max_num_active_reqs), prompt_tokens=2, output_tokens=3)
        _run(core, streams=1, prompt_tokens=2, output_tokens=9)
        kept.write(probe_seconds, scheduler.fit.steps)
    scheduler.fit.refit()
    core.reset_prefix_cache()
    _run(core, streams=1, prompt_tokens=2, output_tokens=1)  # a step, which publishes that the cache is empty
    scheduler.make_stats()  # takes the counts of these requests, so that no metric shows them


def _calibrate_pooler(core: BatonCore) -> None:
    task = core.vllm_config.model_config.get_pooling_task(core.get_supported_tasks())

    def run(tokens: int) -> float:
        params, name = PoolingParams(task=task), uuid.uuid4().hex
        params.verify(core.vllm_config.model_config)
        draft = EngineCoreRequest(name, [0] * tokens, None, None, params, time.time(), None, name, None)
        core.add_request(core.preprocess_add_request(draft)[0])
        return _finish(core)

    run(8)
    core.scheduler.fit = CostFit()
    run(8)
    _try_longer_prompts(core, run)
    core.scheduler.fit.refit()
    core.scheduler.make_stats()


def _try_longer_prompts(core: BatonCore, run: Callable[[int], float]) -> None:
    longest = min(core.scheduler.max_model_len - 2, core.scheduler.scheduler_config.max_num_batched_tokens)
    longest = min(core.gather(longest))  # with `--max-model-len auto`, each rank's memory decides its own
    tokens = 32
    while run(min(tokens, longest)) < _LONG_STEP_SECONDS and tokens < longest:
        tokens *= 4


def _run(core: BatonCore, streams: int, prompt_tokens: int, output_tokens: int, **options: Any) -> float:
    for _ in range(streams):
        name = uuid.uuid4().hex
        params = SamplingParams(
            max_tokens=output_tokens, extra_args={EARLIER_TOKENS: []}, **{"temperature": 0} | options
        )
        request, _ = core.preprocess_add_request(
            EngineCoreRequest(name, [0] * prompt_tokens, None, params, None, time.time(), None, name, None)
        )
        continue_log(request, ChoiceState(name, 0, output_tokens))
        core.add_request(request)
    return _finish(core)


def _finish(core: BatonCore) -> float:
    """Returns the seconds that it took, which are the same on all the ranks of a group."""
    scheduler, began = core.scheduler, core.scheduler.step_clock.now()
    while any(core.gather(scheduler.has_unfinished_requests())):
        core.post_step(has_computed := core.step_fn()[1])
        if core.group and not has_computed:
            core.execute_dummy_batch()
    while scheduler.has_requests() or core.batch_queue:  # these steps only clean up
        core.post_step(core.step_fn()[1])
    return float(max(core.gather(scheduler.step_clock.now() - began)))
