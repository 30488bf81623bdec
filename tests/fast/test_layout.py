"""What `baton up` runs on a machine's GPUs or cores."""

import asyncio
import os
import re
from unittest.mock import patch

import pytest

from baton.cli import machine
from baton.cli.checkpoint import Checkpoint
from baton.cli.data_dir import open_data_dir
from baton.cli.devices import VLLM_GPU_SHARE
from baton.cli.layout import lay_out
from baton.cli.main import parse
from baton.cli.models import flag_value
from baton.cli.plan import describe_plan
from baton.common import dtypes
from baton.common.errors import StartError
from baton.common.network import free_ports
from baton.common.processes import holding_locks
from baton.common.versions import Versions
from tests.support.stack import api_layer

pytestmark = pytest.mark.thorough

GB = 1 << 30


@pytest.fixture
def data(tmp_path):
    with open_data_dir(tmp_path) as data:
        yield data


def layout_of(data, *flags, config=None, weights=1):
    args = parse(["up", f"--port={free_ports(1)[0]}", *flags])
    return args, lay_out(args, data, lambda model: Checkpoint(config or {}, weights, is_downloaded=False))


@pytest.fixture
def lay(data, monkeypatch):
    """Each service's own view of its settings, by its name."""

    def lay(gpus, *flags, **checkpoint):
        monkeypatch.setattr(machine, "visible_gpus", lambda: [str(gpu) for gpu in range(gpus)])
        services = {}
        for service in layout_of(data, *flags, **checkpoint)[1].services[1:]:
            with patch.dict(os.environ, service.environment):
                services[service.name] = parse(service.command[3:])
            services[service.name].gpus = service.environment.get("CUDA_VISIBLE_DEVICES")
        return services

    return lay


@pytest.mark.parametrize(
    ("gpus", "flags", "context", "generation"),
    [
        (1, [], "", "0"),
        (1, ["--generation=1"], "", "0"),
        (1, ["--generation=0"], "0", ""),
        (1, ["--context=1"], "0", "0"),
        (1, ["--disaggregate=always"], "0", "0"),
        (1, ["--context-args=--enforce-eager"], "0", "0"),
        (1, ["--add-model", "embed"], "", "0 0"),
        (3, ["-tp", "2"], "", "0,1"),
        (8, ["-tp", "4", "-pp", "2"], "", "0,1,2,3,4,5,6,7"),
        (4, ["--generation=4"], "", "0 1 2 3"),
        (4, ["--generation-args", "-tp 4"], "", "0,1,2,3"),
        (2, [], "0", "1"),
        (4, [], "0", "1 2 3"),
        (8, [], "0 1", "2 3 4 5 6 7"),
        (2, ["-tp", "2"], "", "0,1"),
        (4, ["--tensor_parallel_size=2"], "0,1", "2,3"),
        (8, ["-tp", "2"], "0,1", "2,3 4,5 6,7"),
        (8, ["-tp", "2", "-pp", "2"], "0,1,2,3", "4,5,6,7"),
        (8, ["--generation-args", "-tp 4"], "4 5 6 7", "0,1,2,3"),
        (8, ["-tp=2", "--context-args", "-tp 1"], "6 7", "0,1 2,3 4,5"),
        (4, ["-dp", "2", "-tp", "2"], "", "0,1,2,3"),
        (6, ["--context-args=-tp 2", "--generation-args=-dp 4"], "4,5", "0,1,2,3"),
        (8, ["--context=0"], "", "0 1 2 3 4 5 6 7"),
        (4, ["--generation=1"], "0 1 2", "3"),
        (4, ["--context=1", "--generation=1"], "0", "1"),
    ],
)
def test_every_gpu_is_used_unless_both_counts_are_given(lay, gpus, flags, context, generation):
    services = lay(gpus, *flags).values()
    for role, expected in (("context", context), ("generation", generation)):
        assert " ".join(each.gpus for each in services if each.command == role) == expected


@pytest.mark.parametrize(("config", "weights"), [({"num_experts": 8}, "1.0 GB"), ({}, "2.0 GB")])
def test_a_group_is_one_service_and_a_worker_for_each_rank(data, monkeypatch, tmp_path, config, weights):
    monkeypatch.setattr(machine, "visible_gpus", list)
    monkeypatch.setattr(machine, "free_memory", lambda: 64 * GB)
    args, layout = layout_of(data, "-dp=2", "--dtype=bfloat16", config=config, weights=GB)
    layout.workers.write_addresses()
    first, second = (int(line.rpartition(":")[2]) for line in layout.workers.addresses_file.read_text().split())
    assert (len(layout.workers.services), layout.routers[0].environment["BATON_MIN_WORKERS"]) == (1, "2")
    assert (layout.workers.worker_ids, second - first) == (["generation-0-dp0", "generation-0-dp1"], 3)
    assert re.search(rf"generation-0 \(2 ranks\).* {weights} .* for each rank", describe_plan(args, layout, tmp_path))


def test_a_roles_flags_reach_it_alone_and_win(lay):
    services = lay(2, "--max-num-seqs=8", "--context-args", "--enforce-eager", "--generation-args=--lease-seconds 3")
    assert services["context-0"].vllm_args == ["--max-num-seqs=8", "--enforce-eager"]
    assert services["generation-0"].vllm_args == [services["router-0"].model_args] == ["--max-num-seqs=8"]
    assert (services["context-0"].lease_seconds, services["generation-0"].lease_seconds) == (10, 3)


@pytest.mark.parametrize(("flags", "share"), [([], "0.425"), (["--gpu-memory-utilization", "0.6"], "0.300")])
def test_workers_on_one_gpu_divide_its_memory_and_have_one_lock(lay, flags, share, tmp_path):
    context, alone, generation, _ = lay(2, "--context=2", "--generation=1", *flags).values()
    assert [each.vllm_args[-1] for each in (context, generation)] == [f"--gpu-memory-utilization={share}"] * 2
    assert context.load_locks == [str(tmp_path / "run/gpu-0.lock")]
    assert (context.load_locks, alone.load_locks, alone.vllm_args) == (generation.load_locks, (), flags)


async def test_holders_of_one_lock_load_in_turn(tmp_path):
    def load():
        with holding_locks([str(tmp_path / "1"), str(tmp_path / "0")]):
            pass

    with holding_locks([str(tmp_path / "1")]):
        second = asyncio.create_task(asyncio.to_thread(load))
        assert not (await asyncio.wait([second], timeout=0.2))[0]
    await asyncio.wait_for(second, 10)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-tp", "2", "-pp", "2"], "need 4 GPUs, and 2 are visible"),
        (["-tp", "two"], "--tensor-parallel-size must be a whole number"),
        (["--context=0", "--generation=0"], "at least one worker"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(lay, flags, cause):
    with pytest.raises(StartError, match=cause):
        lay(2, *flags)


@pytest.mark.parametrize(("visible", "expected"), [(None, ["GPU-a", "GPU-b"]), ("3,1", ["3", "1"]), ("", [])])
def test_gpus_are_those_that_the_driver_lists_or_the_variable_names(tmp_path, monkeypatch, visible, expected):
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a; echo GPU-b\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(machine, "versions", lambda: Versions("0.1.0", "0.32.0", "vllm"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert machine.visible_gpus() == expected


def test_a_further_model_has_its_own_flags_and_the_first_takes_the_gpus_that_are_left(lay, monkeypatch):
    monkeypatch.setenv("BATON_MAX_MODEL_LEN", "9000")
    added = ["--add-model", "org/embed", "--add-model", "org/small -tp 2 --context 1 --context-args '-tp 1'"]
    services = lay(8, "--dtype=float32", "--drain-seconds=7", *added)
    assert {name: (each.model.rpartition("/")[2], each.gpus) for name, each in services.items() if each.gpus} == {
        "context-0": ("SmolLM2-135M-Instruct", "2"),
        **{f"generation-{index}": ("SmolLM2-135M-Instruct", str(3 + index)) for index in range(3)},
        "embed-generation-0": ("embed", "6"),
        "small-context-0": ("small", "7"),
        "small-generation-0": ("small", "0,1"),
    }
    assert (services["embed-generation-0"].vllm_args, services["embed-generation-0"].drain_seconds) == ([], 7)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "model's name"),
        ("a --generation x", "not a number"),
        ("a --api-key k", "whole router"),
        ("a 'b", "quotation"),
    ],
)
def test_a_mistake_in_a_further_model_is_named(text, cause, capsys):
    with pytest.raises(SystemExit):
        parse(["up", "--add-model", text])
    assert cause in capsys.readouterr().err


def test_a_model_cannot_be_given_twice(lay):
    with pytest.raises(StartError, match="served already"):
        lay(2, "--add-model", "a", "a --dtype float32")


def test_a_running_cluster_grows_onto_free_gpus_only(data, monkeypatch):
    monkeypatch.setattr(machine, "visible_gpus", lambda: list("012"))
    args, layout = layout_of(data, "--context=1", "--generation=1")
    workers = layout.workers
    (new,) = workers.plan_more(workers.models[args.model], {"generation": 1})
    workers.write_addresses()
    assert (new.name, new.devices, len(workers.addresses_file.read_text().split())) == ("generation-1", ["2"], 3)
    with pytest.raises(StartError, match="too few GPUs are free"):
        workers.plan_more(workers.models[args.model], {"context": 1})


def test_one_worker_has_its_gpu_to_itself_and_the_router_waits_for_it_alone(lay):
    worker, router = lay(1).values()
    assert (worker.vllm_args, worker.load_locks, router.min_workers) == ([], (), 1)


@pytest.mark.parametrize(
    ("flags", "row"),
    [
        ([], r"generation-0 +Qwen/Qwen3-8B +0 +auto +15.0 GB +under 7.1 GB, of the 22.1 GB"),
        (["--gpu-memory-utilization=0.75"], r"generation-0 .* under 3.0 GB, of the 18.0 GB"),
        (["--context=1"], r"context-0 .* the weights do not fit, of the 10.2 GB"),
        (["--kv-cache-size=2GB"], r"generation-0 .* 15.0 GB +2.0 GB\n"),
    ],
)
def test_the_plan_has_each_workers_gpus_and_memory(data, monkeypatch, tmp_path_factory, flags, row):
    (program := tmp_path_factory.mktemp("bin") / "nvidia-smi").write_text("#!/bin/sh\necho 0, GPU-a, 24576\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent))
    monkeypatch.setattr(machine, "visible_gpus", lambda: ["0"])
    plan = describe_plan(*layout_of(data, "--model=Qwen/Qwen3-8B", *flags, weights=15 * GB), data.path)
    assert re.search(row, plan), plan
    assert "It would download 15.0 GB for Qwen/Qwen3-8B" in plan


def test_a_large_and_a_small_model_both_fit_one_gpu(data, monkeypatch):
    monkeypatch.setattr(machine, "visible_gpus", lambda: ["0"])
    monkeypatch.setattr(machine, "gpu_memory", lambda: {"0": 20 * GB})
    args = parse(["up", "large", "--add-model=small", "--dry-run"])
    layout = lay_out(args, data, lambda model: Checkpoint({}, {"large": 14, "small": 1}[model.name] * GB, True))
    shares = [flag_value(each.command, "--gpu-memory-utilization") for each in layout.workers.services.values()]
    assert shares == ["0.750", "0.100"]


def test_the_plan_knows_vllms_share_of_a_gpu():
    api_layer()
    from vllm.config import CacheConfig

    assert CacheConfig().gpu_memory_utilization == VLLM_GPU_SHARE


def dtypes_of(services):
    return [flag_value(each.vllm_args, "--dtype") for each in services.values() if each.command != "router"]


BFLOAT16 = {"dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        (BFLOAT16, [], "float32"),
        (BFLOAT16, ["--dtype", "auto", "--context-args=--dtype=auto"], "float32"),
        ({"torch_dtype": "float16", "quantization_config": None}, [], "float32"),
        (BFLOAT16, ["--dtype=half"], "half"),
        (BFLOAT16, ["--context-args=--dtype=bfloat16"], "bfloat16"),
        (BFLOAT16, ["-q", "fp8"], None),
        (BFLOAT16, ["--kv-cache-dtype=fp8"], None),
        (BFLOAT16 | {"quantization_config": {"quant_method": "awq"}}, [], None),
        ({"text_config": {"linear_num_key_heads": 16}}, [], None),
    ],
)
def test_a_cpu_without_bfloat16_computes_in_float32_where_it_can(lay, monkeypatch, config, flags, expected):
    monkeypatch.setattr(machine, "free_memory", lambda: 64 * GB)
    monkeypatch.setattr(dtypes, "emulates_bfloat16", lambda: True)
    assert dtypes_of(lay(0, *flags, config=config)) == [expected] * 2


@pytest.mark.parametrize(
    ("emulates", "free", "expected"),
    [
        (True, 64, ["float32"] * 2),
        (True, 30, ["float32"]),
        (True, 16, ["bfloat16"]),
        (False, 30, [None] * 2),
        (False, 23, [None] * 2),  # forks share one import of vLLM
        (False, 16, [None]),
    ],
)
def test_cpu_workers_are_as_many_and_as_wide_as_the_memory_allows(lay, monkeypatch, emulates, free, expected):
    monkeypatch.setattr(machine, "free_memory", lambda: free * GB)
    monkeypatch.setattr(dtypes, "emulates_bfloat16", lambda: emulates)
    assert dtypes_of(lay(0, config=BFLOAT16, weights=10 * GB)) == expected
    with pytest.raises(StartError, match="too little memory: one worker needs"):
        lay(0, config=BFLOAT16, weights=free * GB)


def test_a_later_worker_gets_the_dtype_of_those_that_run(data, monkeypatch):
    monkeypatch.setattr(machine, "visible_gpus", list)
    monkeypatch.setattr(dtypes, "emulates_bfloat16", lambda: True)
    monkeypatch.setattr(machine, "free_memory", lambda: 16 * GB)
    args, layout = layout_of(data, config=BFLOAT16, weights=10 * GB)
    monkeypatch.setattr(machine, "free_memory", lambda: 64 * GB)
    (new,) = layout.workers.plan_more(layout.workers.models[args.model], {"context": 1})
    assert layout.workers.services[new].command[-1] == "--dtype=bfloat16"


@pytest.mark.parametrize("flags", [[], ["--api-key=k"], ["--keys=file"], ["--api-key=k", "--admin-key=mine"]])
def test_only_a_cluster_with_keys_gets_an_admin_key_and_only_its_routers_know_it(data, flags):
    layout = layout_of(data, *flags)[1]
    key = "mine" if len(flags) == 2 else (data.path / "admin-key").read_text().strip() if flags else ""
    assert (layout.routers[0].environment["BATON_ADMIN_KEY"], layout.info.admin_key or "") == (key, key)
    others = [each.environment for each in layout.workers.services.values()], [each.command for each in layout.services]
    assert not key or key not in str(others)
