"""Set-ups and requests that vLLM would take, and that are known to go wrong under Baton."""

from typing import Any

from baton.common.errors import StartError


def refuse_what_is_wrong(config: Any, *, has_tiers: bool) -> None:
    model, parallel = config.model_config, config.parallel_config
    if has_tiers and not config.cache_config.enable_prefix_caching:
        raise StartError("--kv-ram and --kv-disk need prefix caching, which is off")
    if has_tiers and (parallel.pipeline_parallel_size > 1 or parallel.nnodes > 1):
        raise StartError("--kv-ram and --kv-disk do not work with pipeline stages, or with a worker on several nodes")
    if model.is_moe and config.lora_config:
        _refuse_adapters_on_experts(config)
    if config.num_prefill_lookahead_tokens > 1:
        raise StartError(
            "multi-module MTP is not supported: a handle would carry KV of unverified drafts. "
            "Set num_speculative_tokens to 1"
        )
    if model.is_encoder_decoder:
        raise StartError("encoder-decoder models are not supported: vLLM cannot transfer their KV")
    if model.is_diffusion:
        raise StartError("diffusion models are not supported: their state is not a log of tokens")


def _refuse_adapters_on_experts(config: Any) -> None:
    if not any("experts" in each for each in config.lora_config.target_modules or ["experts"]):
        return
    advice = "Give --lora-target-modules without the experts, such as `qkv_proj o_proj`"
    if config.parallel_config.data_parallel_size > 1:
        raise StartError(f"with --data-parallel-size, another rank's experts would apply the wrong adapter. {advice}")
    if config.device_config.device_type == "cpu":
        raise StartError(f"vLLM has no CPU kernel for adapters on experts. {advice}")


def refuse_request(config: Any, params: Any) -> None:
    """Makes the checks that a router cannot, because they depend on this worker's device and flags."""
    params._validate_spec_decode(config.speculative_config)
    if params.prompt_logprobs is not None and config.lora_config and config.device_config.device_type == "cpu":
        raise ValueError("prompt logprobs, as with echo and logprobs, do not work with --enable-lora on CPUs")
