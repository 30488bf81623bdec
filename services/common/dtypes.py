"""What `--dtype auto` means on a CPU that only emulates 16-bit floats."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

WHY_FLOAT32 = "as this CPU has no bfloat16 instructions. --dtype bfloat16 halves the KV cache, but prefills far slower"

_NATIVE_BFLOAT16 = {"avx512_bf16", "amx_bf16", "bf16"}
# Each of these picks kernels that are built for 16-bit activations.
_FLAGS_WITH_A_DTYPE = ("--dtype", "--quantization", "--kv-cache-dtype", "--lora-dtype")


def prefers_float32(config: Mapping[str, Any], option: Callable[[str], object]) -> bool:
    """Whether a CPU engine should run the model in float32.

    `config` is the model's config.json, and `option` gives the value of one of vLLM's flags.
    A float16 checkpoint gains as much as a bfloat16 one, and float32 holds both exactly.
    """
    keys = {key for part in (config, config.get("text_config") or {}) for key, value in part.items() if value}
    is_quantized = bool(keys & {"quantization_config", "compression_config", "quantization"})
    has_linear_attention = any(key.startswith("linear_") for key in keys)  # vLLM's CPU kernel takes only bfloat16
    is_open = all(option(flag) in (None, "auto") for flag in _FLAGS_WITH_A_DTYPE)
    return bool(config) and is_open and not (is_quantized or has_linear_attention) and emulates_bfloat16()


@functools.cache
def emulates_bfloat16() -> bool:
    """Only x86 and Arm list their features in this form. Other CPUs keep vLLM's choice."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    features = {feature for name, _, text in lines if name.strip() in ("flags", "Features") for feature in text.split()}
    return bool(features) and not features & _NATIVE_BFLOAT16
