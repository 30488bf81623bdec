"""The flags for experts on several GPUs reach vLLM, or are refused by name before any rank starts."""

import importlib.util
import os
import typing
from unittest.mock import patch

import pytest
from vllm.config.parallel import All2AllBackend

from baton.common.errors import StartError
from baton.common.settings import WorkerSettings
from baton.engine.expert_flags import prepare_expert_flags
from baton.vllm_forms.arguments import parse_vllm_arguments
from baton.vllm_forms.flag_support import ALL2ALL_PACKAGES

pytestmark = pytest.mark.thorough

WIDE = "--enable-expert-parallel --all2all-backend=deepep_low_latency --enable-eplb --enable-dbo"


def prepare(flags, *, on_cpu=False, installed=("deep_ep",), **settings):
    """Returns the arguments for vLLM, and its variables."""
    settings = WorkerSettings(vllm_args=tuple(flags.split()), **settings)
    arguments = parse_vllm_arguments(settings)
    with patch.dict(os.environ), patch.object(importlib.util, "find_spec", installed.__contains__):
        prepare_expert_flags(arguments, settings, on_cpu=on_cpu)
        return arguments, dict(os.environ)


@pytest.mark.parametrize("flag", ["--all2all-backend=nixl_ep", "--enable-eplb", "--enable-dbo", "--ubatch-size=2"])
def test_cpus_refuse_what_only_gpus_have(flag):
    with pytest.raises(StartError, match=f"^{flag.partition('=')[0]} needs GPUs"):
        prepare(flag, on_cpu=True)


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        ("--all2all-backend=mori_low_latency", "mori_low_latency needs the package mori"),
        ("--enable-eplb", "--enable-eplb needs --enable-expert-parallel"),
        (f"{WIDE} --eplb-config.use_async=false", "raise --hang-seconds"),
        ("--enable-dbo", "--enable-dbo .* need --all2all-backend deepep_high_throughput or"),
    ],
)
def test_gpus_refuse_what_cannot_work(flags, why):
    with pytest.raises(StartError, match=why):
        prepare(flags)


def test_the_flags_of_a_wide_deployment_pass_and_keep_the_runner_of_other_workers():
    arguments, variables = prepare(f"{WIDE} --eplb-config.use_async=false", hang_seconds=60)
    assert (arguments.all2all_backend, arguments.enable_eplb, arguments.enable_dbo) == (
        "deepep_low_latency",
        True,
        True,
    )
    assert variables["VLLM_USE_V2_MODEL_RUNNER"] == "1"


def test_every_back_end_of_vllm_has_its_package_or_needs_none():
    built_in = {"naive", "pplx", "allgather_reducescatter", "passthrough"}
    assert set(typing.get_args(All2AllBackend)) == built_in | ALL2ALL_PACKAGES.keys()
