"""What Baton relies on in vLLM and NIXL, beyond what the step-level bench and the same-answers tests would show."""

import dataclasses
import importlib
import inspect
import mmap
import os
from unittest.mock import patch

import pytest
import torch
from vllm import SamplingParams
from vllm.distributed import nixl_utils
from vllm.entrypoints.serve.utils.api_utils import validate_json_request
from vllm.sampling_params import StructuredOutputsParams

from baton.common.errors import StartError
from baton.common.network import free_ports
from baton.engine.platform.hooks import hook, hooks_by_call, require_hooks
from baton.engine.platform.patches import kv_cache_in, nixl_agent_without_spinning
from baton.frontend.direct import ENDPOINTS
from baton.vllm_forms import params
from harness.programs import ENVIRONMENT, ROOT, ProgramFailed, run
from tests.support.step_bench import model_folder


def overrides_of_vllm():
    """Each method of Baton's that replaces one of vLLM's, with that one."""
    for path in (ROOT / "services").rglob("*.py"):
        if "from vllm" not in path.read_text():
            continue
        module = importlib.import_module(
            ".".join(("baton", *path.relative_to(ROOT / "services").with_suffix("").parts))
        )
        for ours in (each for each in vars(module).values() if inspect.isclass(each)):
            parents = [each for each in ours.__mro__ if each.__module__.startswith("vllm.")]
            for name, method in vars(ours).items() if ours.__module__ == module.__name__ else ():
                theirs = next((vars(each)[name] for each in parents if name in vars(each)), None)
                if theirs and inspect.isfunction(method) and name != "__init__":
                    yield method, theirs


def test_every_override_is_checked_at_the_start():
    overrides = dict(overrides_of_vllm())
    hooks = {ours for ours in overrides if hasattr(ours, "was_called")}
    assert len(hooks) > 20
    assert [ours.__qualname__ for ours in overrides.keys() - hooks if not hasattr(ours, "overrides")] == []
    for ours in hooks:
        assert list(inspect.signature(ours).parameters) == list(inspect.signature(overrides[ours]).parameters)


def test_a_cache_that_vllm_allocates_in_another_way_stops_the_start():
    buffer = mmap.mmap(-1, 4096)
    with kv_cache_in(buffer):
        torch.zeros(4096, dtype=torch.int8)[7] = 1
    assert buffer[7] == 1
    with pytest.raises(StartError, match="does not allocate its KV cache"), kv_cache_in(buffer):
        torch.empty(4096, dtype=torch.int8)


def test_a_hook_counts_as_called_if_any_process_has_called_it():
    class Plugin:
        @hook
        def step(self):
            return 7

    before = hooks_by_call(Plugin())
    with pytest.raises(StartError, match=r"does not call .*Plugin\.step"):
        require_hooks([before])
    assert Plugin().step() == 7
    require_hooks([before, hooks_by_call(Plugin())])


_RENAMING_VLLM = """
import sys
if "baton.engine.fork_server" in sys.orig_argv:
    import inspect, textwrap
    from vllm.v1.core.sched import scheduler as module
    Scheduler, scope = module.Scheduler, {}
    Scheduler._clip = Scheduler._reserve_prefill_lookahead
    source = textwrap.dedent(inspect.getsource(Scheduler.schedule))
    exec(source.replace("._reserve_prefill_lookahead(", "._clip("), vars(module), scope)
    Scheduler.schedule = scope["schedule"]
"""


def test_a_vllm_that_no_longer_calls_an_override_stops_the_start(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(_RENAMING_VLLM)
    ports = [f"--{name}={port}" for name, port in zip(("port", "http-port", "kv-port"), free_ports(3), strict=True)]
    with pytest.raises(
        ProgramFailed, match=r"baton: this vLLM does not call BatonScheduler._reserve_prefill_lookahead;"
    ):
        run("baton", "context", model_folder(), *ports, env=ENVIRONMENT | {"PYTHONPATH": str(tmp_path)}, timeout=300)


def test_every_sampling_parameter_reaches_the_engine_or_is_known_not_to():
    by_other_names = (
        "n max_tokens structured_outputs extra_args repetition_detection _eos_token_id _all_stop_token_ids "
        "_bad_words_token_ids"
    )
    of_the_router = (
        "stop bad_words detokenize skip_special_tokens spaces_between_special_tokens include_stop_str_in_output "
        "output_kind stream_interval skip_clone output_text_buffer_length flat_logprobs"
    )
    not_served = (
        "watermarking _watermarking_skipped prompt_logprob_token_ids prompt_logprob_start trace_decode_token_ids "
        "routed_experts_prompt_start"
    )
    known = {*params.SAMPLING_FIELDS, *f"{by_other_names} {of_the_router} {not_served}".split()}
    assert set(SamplingParams.__struct_fields__) == known
    grammar_fields = {field.name for field in dataclasses.fields(StructuredOutputsParams)}
    assert grammar_fields == {*params.GRAMMAR_FIELDS, "_backend", "_backend_was_auto"}


@pytest.mark.parametrize(("module", "path"), [(inspect.getmodule(each), path) for path, each in ENDPOINTS.items()])
def test_the_endpoints_that_are_called_directly_have_no_check_that_baton_skips(module, path):
    (route,) = (route for route in module.router.routes if route.path == path)
    assert [each.dependency for each in route.dependencies] == [validate_json_request]
    wrappers, endpoint = [], route.endpoint
    while hasattr(endpoint, "__wrapped__"):
        wrappers.append(endpoint.__code__.co_qualname.partition(".")[0])
        endpoint = endpoint.__wrapped__
    assert wrappers == (
        ["with_cancellation"] if path.endswith("tokenize") else ["with_cancellation", "load_aware_call"]
    )


def test_nixls_agent_takes_the_delay_of_its_progress_thread():
    bindings, delays = nixl_utils.NixlWrapper.__init__.__globals__["nixlBind"], []
    create = bindings.nixlAgent

    def noting_the_delay(name, config):
        delays.append(config.pthrDelay)
        return create(name, config)

    with (
        patch.dict(os.environ, UCX_NET_DEVICES="lo"),
        patch.object(bindings, "nixlAgent", noting_the_delay),
        nixl_agent_without_spinning(),
    ):
        nixl_utils.NixlWrapper("quiet", nixl_utils.nixl_agent_config(num_threads=0))
    assert delays == [100_000]
