"""Set-ups that vLLM would start, and that are known to go wrong under Baton."""

from typing import Any

from baton.common.errors import StartError


def refuse_what_is_wrong(config: Any) -> None:
    model = config.model_config
    if config.num_prefill_lookahead_tokens > 1:
        raise StartError(
            "multi-module MTP is not supported: a handle would carry KV of unverified drafts. "
            "Set num_speculative_tokens to 1"
        )
    if model.is_encoder_decoder:
        raise StartError("encoder-decoder models are not supported: vLLM cannot transfer their KV")
    if model.is_diffusion:
        raise StartError("diffusion models are not supported: their state is not a log of tokens")
