"""The flags for experts on several GPUs. vLLM would ignore some of their mistakes, and report others from a rank."""

import argparse
import importlib.util
import os

from baton.common.environment import flag_name
from baton.common.errors import StartError
from baton.common.settings import WorkerSettings
from baton.vllm_forms.arguments import changed
from baton.vllm_forms.flag_support import ALL2ALL_PACKAGES, NEED_GPUS, OVERLAPPING_ALL2ALL


def prepare_expert_flags(arguments: argparse.Namespace, settings: WorkerSettings, *, on_cpu: bool) -> None:
    """Call it before vLLM makes its config."""
    for name in changed(arguments, NEED_GPUS) if on_cpu else ():
        raise StartError(f"{flag_name(name)} needs GPUs: vLLM's CPU build does not have it")
    backend = arguments.all2all_backend
    if (package := ALL2ALL_PACKAGES.get(backend)) and not importlib.util.find_spec(package):
        raise StartError(f"--all2all-backend {backend} needs the package {package}, which is not installed")
    if arguments.enable_eplb and not arguments.enable_expert_parallel:
        raise StartError("--enable-eplb needs --enable-expert-parallel")
    if (
        arguments.enable_eplb
        and not arguments.eplb_config.use_async
        and settings.hang_seconds <= WorkerSettings.hang_seconds
    ):
        raise StartError(
            "--eplb-config without use_async moves all experts in one step, which would count as a hang: "
            "leave use_async on, or raise --hang-seconds above that step"
        )
    if arguments.enable_dbo or arguments.ubatch_size > 1:
        if backend not in OVERLAPPING_ALL2ALL:
            raise StartError(
                f"--enable-dbo and --ubatch-size need --all2all-backend {' or '.join(OVERLAPPING_ALL2ALL)}"
            )
        # vLLM would fall back to its V1 runner, which draws other tokens from a seed than the workers without the flag.
        os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "1")
