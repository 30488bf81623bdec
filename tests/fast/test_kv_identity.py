"""Which engines may use each other's KV: by their settings, their model's files and the weights that they loaded."""

import dataclasses
import json
import shlex
import shutil
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch
from vllm.config import LoadConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.model_loader import ShardedStateLoader, get_model_loader

from baton.common.file_digests import FileChanged
from baton.common.fingerprint import kv_difference, log_difference
from baton.common.settings import WorkerSettings
from baton.engine.kv import identity_settings
from baton.engine.kv.identity import KvIdentity
from baton.engine.model.loaded_weights import LoadedWeights, naming_weights
from baton.vllm_forms.arguments import _defaults, parse_vllm_arguments
from tests.fast.test_engine_tiers import PROMPT, ROW, files, restored
from tests.support.made_up_model import BLOCK
from tests.support.step_bench import Bench, log_of

pytestmark = pytest.mark.thorough

RANK = LoadedWeights(["model"], ["model"])


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for name in ("config.json", "model.safetensors"):
        (folder / name).write_text("{}")
    return folder


def fingerprint(model, flags="", ranks=(RANK,), while_loading=lambda: None, revision=None, draft=None, **variables):
    arguments = parse_vllm_arguments(WorkerSettings(model=str(model), vllm_args=tuple(shlex.split(flags))))
    identity = KvIdentity(arguments, variables)
    while_loading()
    model_config = SimpleNamespace(model=str(model), revision=revision, hf_config_path=None)
    speculation = draft and Mock(draft_model_config=SimpleNamespace(model=str(draft), revision=None))
    return identity.fingerprint(SimpleNamespace(model_config=model_config, speculative_config=speculation), ranks)


@pytest.mark.parametrize(
    "flags",
    [
        """--hf-overrides '{"rope_theta": 500}'""",
        """--mm-processor-kwargs '{"do_resize": false}'""",
        "--enable-tower-connector-lora",
        "--disable-sliding-window",
        "--load-format dummy",
    ],
)
def test_a_flag_that_makes_another_model_is_named_and_shares_neither_logs_nor_kv(folder, flags):
    theirs, ours = fingerprint(folder, flags), fingerprint(folder)
    for why in (log_difference(theirs, ours), kv_difference(theirs, ours)):
        assert why.startswith(f"{flags.split()[0]} is ")


@pytest.mark.parametrize(
    "given",
    [
        {"flags": "--mamba-ssm-cache-dtype float16"},
        {"flags": "--model-impl transformers"},
        {"flags": "--attention-config.flash_attn_version 2"},
        {"VLLM_MLA_DISABLE": "1"},
        {"VLLM_SSM_CONV_STATE_LAYOUT": "SD"},
        {"VLLM_OF_A_LATER_RELEASE": "1"},
        {"ranks": [LoadedWeights(["model"], ["model", "speculator"])]},
        {"ranks": [LoadedWeights(["model"], ["model"], "tensors")]},
    ],
)
def test_whatever_else_may_shape_kv_keeps_it_apart_and_lets_streams_move(folder, given):
    theirs, ours = fingerprint(folder, **given), fingerprint(folder)
    assert (log_difference(theirs, ours), kv_difference(theirs, ours).split()[0]) == (None, "kv_settings")
    assert theirs == fingerprint(folder, **given)


def test_a_speculator_with_kv_counts_with_its_settings_but_for_how_far_it_drafts(folder):
    def drafting(**fields):
        given = json.dumps({"model": str(folder), "num_speculative_tokens": 3} | fields)
        return fingerprint(folder, f"--speculative-config '{given}'", draft=folder)

    assert drafting() == drafting(num_speculative_tokens=1) != drafting(kv_cache_dtype="fp8")


def test_a_flag_of_a_later_vllm_counts(folder):
    later = dataclasses.make_dataclass("Later", [("new_rope", bool, False)], bases=(AsyncEngineArgs,))
    arguments = parse_vllm_arguments(WorkerSettings(model=str(folder)))
    arguments.new_rope = True
    with patch.object(identity_settings, "AsyncEngineArgs", later):
        assert identity_settings.kv_settings(arguments, {}) == {"--new-rope": "true"}


def test_the_lists_name_only_flags_that_vllm_has():
    assert {*identity_settings.FLAGS_LEFT_OUT, *identity_settings.ANSWER_FLAGS} - set(vars(_defaults())) <= {
        "log_level"
    }


def test_roles_may_differ_in_how_they_run(folder):
    flags = (
        "-tp 2 --max-num-seqs 3 --max-num-batched-tokens 99 --enforce-eager -O3 --async-scheduling --seed 5 "
        "--gpu-memory-utilization 0.5 --num-gpu-blocks-override 24 --enable-lora --max-loras 4 "
        "--no-enable-prefix-caching "
        "--served-model-name other --enable-auto-tool-choice --tool-call-parser hermes --load-format safetensors "
        """--speculative-config '{"method": "ngram", "num_speculative_tokens": 3}' --hf-token secret"""
    )
    variables = (
        "HOST_IP NIXL_SIDE_CHANNEL_PORT USE_V2_MODEL_RUNNER LOGGING_LEVEL API_KEY CPU_OMP_THREADS_BIND "
        "SERVICE_HOST ROUTER_SERVICE_PORT_HTTP PORT_8000_TCP_ADDR"
    )
    environment = {f"VLLM_{name}": "1" for name in variables.split()} | {"CUDA_VISIBLE_DEVICES": "3"}
    assert fingerprint(folder, flags, [RANK, RANK], **environment) == fingerprint(folder)


def test_the_spelling_of_a_value_does_not_count_and_the_content_of_a_named_file_does(folder, tmp_path):
    as_json = fingerprint(folder, """--hf-overrides '{"b": 2,"a": 1}'""")
    assert as_json == fingerprint(folder, "--hf_overrides.a 1 --hf_overrides.b 2")
    (scales := tmp_path / "scales.json").write_text("1")
    before = fingerprint(folder, f"--mm-encoder-fp8-scale-path {scales}")
    scales.write_text("2")
    assert kv_difference(fingerprint(folder, f"--mm-encoder-fp8-scale-path {scales}"), before)


@pytest.mark.parametrize(
    ("name", "differs"),
    [
        ("config.json", "revision"),
        ("hf_quant_config.json", "kv_settings"),
        ("modeling.py", "kv_settings"),
        ("tokenizer_config.json", None),
        ("README.md", None),
    ],
)
def test_a_folder_counts_with_the_files_that_a_model_is_built_from(folder, name, differs):
    before = fingerprint(folder)
    (folder / name).write_text("[]")
    why = kv_difference(fingerprint(folder), before)
    assert (why and why.split()[0]) == differs


def test_a_config_that_is_replaced_during_the_load_stops_the_start(folder):
    with pytest.raises(FileChanged, match=r"config\.json"):
        fingerprint(folder, while_loading=lambda: (folder / "config.json").write_text("[]"))


def test_a_branch_of_the_hub_stands_for_its_commit(tmp_path, folder, monkeypatch):
    shutil.copytree(folder, tmp_path / "models--some--model" / "snapshots" / ("a" * 40))
    (refs := tmp_path / "models--some--model" / "refs").mkdir()
    (refs / "main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert fingerprint("some/model").revision == "a" * 40
    assert fingerprint("some/model", revision=SimpleNamespace(resolved="b" * 40)).revision == "b" * 40


def load(folder, load_format="auto", then=lambda loader: None, value=0.0):
    """With vLLM's own choice of files."""
    load_config, model = LoadConfig(load_format=load_format), torch.nn.Module()
    model.register_buffer("scale", torch.tensor(value, dtype=torch.bfloat16))
    config = SimpleNamespace(
        model_config=SimpleNamespace(model=str(folder)), load_config=load_config, speculative_config=None
    )
    with naming_weights(config, lambda: [model]) as weights:
        loader = get_model_loader(load_config)
        model_config = SimpleNamespace(model=str(folder), model_weights="", revision=None)
        if isinstance(loader, ShardedStateLoader):  # it finds its files only as it loads them, for which it needs ranks
            with patch.object(ShardedStateLoader, "load_weights"):
                loader.load_weights(model, model_config)
        else:
            loader.download_model(model_config)
        then(loader)
    return weights


@pytest.mark.parametrize(
    ("load_format", "counted"),
    [
        ("auto", {"consolidated.safetensors"}),
        ("hf", {"model.safetensors"}),
        ("pt", {"model.pt"}),
        ("sharded_state", {"consolidated.safetensors", "model.safetensors"}),
    ],
)
def test_the_files_that_count_are_those_that_the_loader_reads(folder, load_format, counted):
    names = ("model.safetensors", "consolidated.safetensors", "model.pt", "optimizer.pt")
    for name in names:
        (folder / name).write_text("base")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "model.safetensors"}}))
    found = set()
    for name in names:
        before = load(folder, load_format)
        (folder / name).write_text("tune")
        found |= {name} if load(folder, load_format) != before else set()
    assert (found, before.tensors) == (counted, "")


def test_a_speculators_weights_count_for_kv_only(folder, tmp_path):
    draft = shutil.copytree(folder, tmp_path / "draft")

    def with_draft():
        return load(folder, then=lambda loader: loader.download_model(SimpleNamespace(model=str(draft), revision=None)))

    before = with_draft()
    (draft / "model.safetensors").write_text("tuned")
    assert with_draft().all_files != before.all_files
    assert with_draft().own_files == before.own_files == load(folder).own_files


def test_weights_that_come_from_no_file_are_named_by_their_tensors(folder):
    assert load(folder, "dummy") == load(folder, "dummy") != load(folder, "dummy", value=1.0)


def test_weights_that_are_replaced_during_the_load_stop_the_start(folder):
    with pytest.raises(FileChanged, match=r"model\.safetensors"):
        load(folder, then=lambda loader: (folder / "model.safetensors").write_text("[]"))


def test_files_of_another_identity_are_never_served_and_age_out_within_the_size(tmp_path):
    tiers = {"kv_disk": str(tmp_path), "kv_disk_size": 20 * ROW}
    Bench(**tiers).run(log_of(PROMPT))
    old = set(files(tmp_path))
    assert restored(Bench(flags=("--max-num-seqs=8",), **tiers)) == 5 * BLOCK
    assert restored(Bench(flags=('--hf-overrides={"rms_norm_eps": 0.1}',), **tiers)) == 0
    tuned = Bench(weights="tuned", **tiers)
    assert restored(tuned) == 0
    for token in range(1, 5):
        tuned.run(log_of([token] * 200))
        assert len(files(tmp_path)) <= 20
    assert not old & set(files(tmp_path))
