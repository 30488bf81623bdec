"""What Baton relies on inside vLLM and NIXL. After an upgrade, a failure here names what has moved."""

import functools
import importlib
import inspect

import pytest

# Baton's class, and the methods that vLLM must call on it.
OVERRIDES = {
    "baton.engine.scheduler:BatonScheduler": (
        "schedule update_from_output add_request _reserve_prefill_lookahead _handle_blocked_waiting_request "
        "_update_request_with_output"
    ),
    "baton.engine.connector:NixlConnector": (
        "on_new_request get_num_new_matched_tokens build_connector_meta start_load_kv get_transfer_results "
        "set_xfer_handshake_metadata_pp_aware"
    ),
    "baton.engine.model_worker:ContinuingWorker": "init_device sample_tokens",
    "baton.engine.cpu_worker:CpuWorker": "init_device initialize_from_config",
    "baton.engine.cache_events:CacheEventCollector": "publish",
}
_NIXL = "vllm.distributed.kv_transfer.kv_connector.v1.nixl"
_SKIPPED_DECORATORS = [
    "dependencies=[Depends(validate_json_request)]",
    ")\n@with_cancellation\n@load_aware_call\nasync",
]
# vLLM's code, and what it must say. These are the behaviours that no import or signature would show.
SOURCES = {
    "vllm.v1.core.sched.scheduler:Scheduler": [
        "self._reserve_prefill_lookahead(",
        "self._handle_blocked_waiting_request(",
        "self._update_request_with_output(",
        "request.next_decode_eligible_step",
        "= self.max_num_scheduled_tokens",
        "self.finished_recving_kv_req_ids",
        "self.grammar_compile_error_reqs",
        "self.kv_event_publisher.publish(",
    ],
    "vllm.v1.worker.gpu_model_runner:GPUModelRunner": [
        "self.requests[req_id] = req_state",
        "self.discard_request_mask.np",
        "scheduler_output.kv_cache_block_copies",
    ],
    "vllm.v1.worker.gpu.model_runner": ["new_req_data.prefill_token_ids", "kv_cache_block_copies"],
    "vllm.v1.sample.ops.topk_topp_sampler": ["def forward_cpu(", "def forward_native(", "use_fp64_gumbel"],
    f"{_NIXL}.base_worker": [
        "def _ensure_handshake(",
        "self._reqs_to_send",
        "self._reqs_to_process",
        "self.consumer_notification_counts_by_req",
        "self.expected_consumer_notifications_by_req",
    ],
    f"{_NIXL}.pull_scheduler": ["remote_num_tokens", "do_remote_prefill", "do_remote_decode"],
    "vllm.v1.engine.parallel_sampling:ParentRequest": ["seed + index"],
    "vllm.entrypoints.openai.chat_completion.api_router:create_chat_completion": _SKIPPED_DECORATORS,
    "vllm.entrypoints.openai.completion.api_router:create_completion": _SKIPPED_DECORATORS,
    "vllm.utils:random_uuid": ["uuid.uuid4()"],
    "vllm.entrypoints.openai.responses.serving": [
        "async with self.response_store_lock",
        "self.msg_store",
        "self.enable_store",
    ],
    "vllm.distributed.nixl_utils:NixlWrapper.__init__": ["nixlBind.nixlAgent(", "pthrDelay"],
}


def load(name):
    module, _, path = name.partition(":")
    return functools.reduce(getattr, filter(None, path.split(".")), importlib.import_module(module))


@pytest.mark.parametrize(("name", "method"), [(name, each) for name in OVERRIDES for each in OVERRIDES[name].split()])
def test_an_override_takes_what_vllms_method_takes(name, method):
    ours = load(name)
    theirs = next(each for each in ours.__mro__ if each.__module__.startswith("vllm.") and method in vars(each))
    parameters = [list(inspect.signature(vars(each)[method]).parameters) for each in (ours, theirs)]
    assert parameters[0] == parameters[1]


@pytest.mark.parametrize("name", SOURCES)
def test_vllm_still_does_what_baton_counts_on(name):
    source = inspect.getsource(load(name))
    assert [text for text in SOURCES[name] if text not in source] == []
