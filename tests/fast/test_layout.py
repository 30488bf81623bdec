"""What `baton up` runs on a machine with GPUs."""

import asyncio
import os
from unittest.mock import patch

import pytest

from baton.cli import machine
from baton.cli.layout import lay_out
from baton.cli.main import parse
from baton.common.errors import StartError
from baton.common.network import free_ports
from baton.common.processes import holding_locks


@pytest.fixture
def lay(tmp_path, monkeypatch):
    """Each service's own view of its settings, by its name."""

    def lay(gpus, *flags):
        monkeypatch.setattr(machine, "visible_gpus", lambda: [str(gpu) for gpu in range(gpus)])
        services = {}
        for service in lay_out(parse(["up", f"--port={free_ports(1)[0]}", *flags]), tmp_path, lambda model: 1).services[
            1:
        ]:
            with patch.dict(os.environ, service.environment):
                services[service.name] = parse(service.command[3:])
            services[service.name].gpus = service.environment.get("CUDA_VISIBLE_DEVICES")
        return services

    return lay


@pytest.mark.parametrize(
    ("gpus", "flags", "context", "generation"),
    [
        (1, [], "0", "0"),
        (2, [], "0", "1"),
        (4, [], "0", "1 2 3"),
        (8, [], "0 1", "2 3 4 5 6 7"),
        (2, ["-tp", "2"], "0,1", "0,1"),
        (4, ["--tensor_parallel_size=2"], "0,1", "2,3"),
        (8, ["-tp", "2"], "0,1", "2,3 4,5 6,7"),
        (8, ["-tp", "2", "-pp", "2"], "0,1,2,3", "4,5,6,7"),
        (8, ["--generation-args", "-tp 4"], "4 5 6 7", "0,1,2,3"),
        (8, ["-tp=2", "--context-args", "-tp 1"], "6 7", "0,1 2,3 4,5"),
        (8, ["--context=0"], "", "0 1 2 3 4 5 6 7"),
        (4, ["--generation=1"], "0 1 2", "3"),
        (4, ["--context=1", "--generation=1"], "0", "1"),
    ],
)
def test_every_gpu_is_used_unless_both_counts_are_given(lay, gpus, flags, context, generation):
    services = lay(gpus, *flags).values()
    for role, expected in (("context", context), ("generation", generation)):
        assert " ".join(each.gpus for each in services if each.command == role) == expected


def test_a_roles_flags_reach_it_alone_and_win(lay):
    services = lay(2, "--max-num-seqs=8", "--context-args", "--enforce-eager", "--generation-args=--lease-seconds 3")
    assert services["context-0"].vllm_args == ["--max-num-seqs=8", "--enforce-eager"]
    assert services["generation-0"].vllm_args == services["router-0"].vllm_args == ["--max-num-seqs=8"]
    assert (services["context-0"].lease_seconds, services["generation-0"].lease_seconds) == (10, 3)


@pytest.mark.parametrize(("flags", "share"), [([], "0.425"), (["--gpu-memory-utilization", "0.6"], "0.300")])
def test_workers_on_one_gpu_divide_its_memory_and_have_one_lock(lay, flags, share, tmp_path):
    context, alone, generation, _ = lay(2, "--context=2", "--generation=1", *flags).values()
    assert [each.vllm_args[-1] for each in (context, generation)] == [f"--gpu-memory-utilization={share}"] * 2
    assert context.load_locks == [str(tmp_path / "gpu-0.lock")]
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
    monkeypatch.setattr(machine, "installed_vllm", lambda: "vllm 0.32.0")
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


def test_a_running_cluster_grows_onto_free_gpus_only(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "visible_gpus", lambda: list("012"))
    args = parse(["up", f"--port={free_ports(1)[0]}", "--context=1", "--generation=1"])
    crew = lay_out(args, tmp_path, lambda model: 1).crew
    (new,) = crew.grow(crew.models[args.model], {"generation": 1})
    assert (new.name, new.devices, len(crew.addresses_file.read_text().split())) == ("generation-1", ["2"], 3)
    with pytest.raises(StartError, match="too few GPUs are free"):
        crew.grow(crew.models[args.model], {"context": 1})
