"""`make check-gpu` and `make check-vllm`, as their users run them."""

import re

import pytest

from harness.programs import ROOT, ProgramFailed, run
from tests.support.tiny_models import build_model

pytestmark = pytest.mark.variant


def test_check_gpu_reports_on_cpus_too(tmp_path):
    """With --group, which is the default on two GPUs."""
    model = build_model("dense", tmp_path / "model")
    arguments = f"{model} --dtype=bfloat16 --group --load-seconds=1 --report={tmp_path / 'report'}"
    run("make", "check-gpu", f"ARGS={arguments}", cwd=ROOT, timeout=800)
    report = (tmp_path / "report").read_text()
    assert len(re.findall("^ok ", report, re.MULTILINE)) == 15
    assert re.search(r"No GPU is in use.*B/s.*Unloaded.*--data-parallel-size=2.*All checks passed", report, re.DOTALL)


def test_check_vllm_finds_what_0_36_changes():
    with pytest.raises(ProgramFailed) as failure:
        run("make", "check-vllm", "VERSION=0.36.0", cwd=ROOT, timeout=800)
    breaks, changes = str(failure.value).split("It also changes:")
    for text in (
        "_reserve_prefill_lookahead is gone, and may now be _clip_prefill_chunk_end",
        "validate_parsed_serve_args has moved to vllm.entrypoints.common.cli_args",
        "OutputProcessor now takes collect_stats, and no longer takes log_stats",
        "SecondaryTierManager.__init__ now takes parent_ctx",
        "use_v2_model_runner is gone",
        "new_logprobs is gone from EngineCoreOutput",
        "get_json_response_cls is gone",
        "mamba_cache_mode is gone from MambaSpec",
    ):
        assert text in breaks
    for text in (
        "_sizes is gone",
        "drop is gone",
        "get_offset",
        "GroupCoordinator",
        "EventPublisher",
        "EngineCore.__init__",
    ):
        assert text not in breaks  # Baton's or torch's own names, and changes that its calls survive
    for text in (
        "packed_logprobs",
        "prompt_token_ids was list[int] | None, and is np.ndarray | None",
        "get_request_block_hasher now takes num_hash_lookahead_tokens",
        "pipeline_parallel_size > 1 only for kv_producer",
        "enable_extensible_kv_cache",
    ):
        assert text in changes


def test_check_vllm_passes_the_pinned_release():
    assert run("make", "check-vllm", "VERSION=0.32.0", cwd=ROOT, timeout=800).count("nothing that its files show") == 2
