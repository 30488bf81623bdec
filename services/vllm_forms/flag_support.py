"""The flags of `vllm serve` that vLLM's own engine and handlers do not take care of. A test checks the list."""

import dataclasses

from baton.common.settings import RouterSettings, WorkerSettings

OWN_SETTINGS = {
    "config",
    *(field.name for each in (RouterSettings, WorkerSettings) for field in dataclasses.fields(each)),
}
IMAGES_TRAVEL = "any worker may get any request, so an image travels whole each time"

_REFUSED_FOR = {
    "it moves and stores KV itself; see --kv-ram and --kv-disk": (
        "kv_transfer_config kv_events_config kv_offloading_size kv_offloading_backend"
    ),
    "it has its own": "scheduler_cls worker_cls",
    "its routers balance the ranks; name a node's ranks with --data-parallel-start-rank and -size-local": (
        "data_parallel_rank data_parallel_hybrid_lb data_parallel_external_lb data_parallel_multi_port_external_lb"
    ),
    "it starts and watches the ranks itself": (
        "data_parallel_backend data_parallel_supervisor_port dp_supervisor_probe_interval_s "
        "dp_supervisor_probe_timeout_s dp_supervisor_probe_failure_threshold aggregate_engine_logging"
    ),
    "its ranks plan every step together": "dp_sync_interval prefill_schedule_interval",
    "a group keeps its size; add or remove whole groups": "enable_elastic_ep elastic_ep_max_dp_size",
    "it moves requests off a worker that fails": "enable_fault_tolerance fault_tolerance_config",
    "use --processes": "api_server_count",
    "its gRPC front is always on; see --grpc-port": "grpc",
    "use --max-queued": "max_num_queued_reqs max_num_queued_tokens",
    "use --drain-seconds": "shutdown_timeout",
    "use --sleep-idle-seconds": (
        "enable_sleep_mode sleep_mode_offload_cudagraph sleep_preserve_parameter_names enable_nccl_comm_suspend"
    ),
    "use --log-level and --log-format": (
        "log_config_file logging_config cudagraph_metrics enable_logging_iteration_details"
    ),
    "its traces are its own; see --otlp-traces-endpoint": "collect_detailed_traces",
    "a request's head has a fixed limit": "h11_max_incomplete_event_size h11_max_header_count",
    "it does not serve the routes that this is for": (
        "tokens_only enable_scale_out profiler_config weight_transfer_config cohere_is_reasoning_model cohere_format"
    ),
    "a token log cannot carry what this adds to a request": (
        "enable_prompt_embeds enable_mm_embeds watermark_config enable_trace_replay io_processor_plugin "
        "default_mm_loras"
    ),
    "its reply fields would stay empty": (
        "enable_return_routed_experts return_sampling_mask per_request_spec_decode_metrics aux_output_config"
    ),
    IMAGES_TRAVEL: (
        "mm_processor_cache_type mm_shm_cache_max_object_size_mb mm_tensor_ipc mm_ipc_gpu_memory_gb "
        "mm_processor_device mm_encoder_only ec_transfer_config ec_manager_config"
    ),
}
# These flags are refused with any value but their default.
REFUSED = {name: why for why, names in _REFUSED_FOR.items() for name in names.split()}

# Baton does what these ask for, with or without them.
ALWAYS_SO = (
    "disable_uvicorn_access_log",
    "disable_access_log_for_endpoints",
    "enable_request_id_headers",
    "enable_server_load_tracking",
    "enable_ssl_refresh",
)
# These flags ask for a default of vLLM's that Baton does not follow.
REFUSED_IF_GIVEN = {
    "--no-disable-uvicorn-access-log": "it logs each request itself",
    "--no-enable-request-id-headers": "every reply has its id",
    "--no-enable-server-load-tracking": "/load is always on",
    "--no-enable-ssl-refresh": "certificates are always reread",
    "--enable-flash-late-interaction": "a query and its documents may be on different workers",
}
# A worker on CPUs refuses these. vLLM would ignore most of them there.
NEED_GPUS = ("all2all_backend", "enable_eplb", "enable_dbo", "ubatch_size")
# The package that each --all2all-backend imports, if it needs one.
ALL2ALL_PACKAGES = {
    **dict.fromkeys(("deepep_high_throughput", "deepep_low_latency", "deepep_v2"), "deep_ep"),
    **dict.fromkeys(("mori_high_throughput", "mori_low_latency"), "mori"),
    **dict.fromkeys(
        ("flashinfer_all2allv", "flashinfer_nvlink_one_sided", "flashinfer_nvlink_two_sided"), "flashinfer"
    ),
    "moonep": "moonep",
    "nixl_ep": "nixl_ep",
}
# The back ends that can exchange one half of a batch while the other half is computed.
OVERLAPPING_ALL2ALL = ("deepep_high_throughput", "deepep_low_latency", "nixl_ep")
# These make an API layer run code, read files or fetch from other hosts.
NEED_TRUST = (
    "trust_remote_code",
    "trust_request_chat_template",
    "trust_request_mm_kwargs",
    "tool_parser_plugin",
    "reasoning_parser_plugin",
    "logits_processors",
    "model_class_overrides",
    "tool_server",
    "chat_template",
    "allowed_local_media_path",
    "allowed_media_domains",
    "enable_log_requests",
)
