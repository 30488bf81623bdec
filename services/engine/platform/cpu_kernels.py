"""Faster kernels for an eager CPU engine in float32, which agree with those of vLLM up to rounding."""

from collections.abc import Callable
from typing import Any

import torch
from vllm import ir
from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm as choose_vllms_matmul

Linear = Callable[[Any, Any, Any], Any]  # takes the input, the weight and the bias

_VECTOR_VALUES = 16  # the widest vector of vLLM's CPU kernels
_CACHED_VALUES = 1 << 17  # few enough that several passes over them stay in a core's cache


def choose_matmul(layer: Any, remove_weight: bool) -> None:
    """Replaces vLLM's choice of a matmul kernel, which it makes for each layer once the weights are loaded."""
    if not _fits_float16(layer.weight):
        choose_vllms_matmul(layer, remove_weight)
        if hasattr(layer, "cpu_linear"):
            layer.cpu_linear = _for_any_thread_count(layer.cpu_linear)
        return
    packed = torch.ops.quantized.linear_prepack_fp16(layer.weight.detach(), None)
    fbgemm = torch.ops.quantized.linear_dynamic_fp16.op

    def multiply(x: Any, weight: Any, bias: Any) -> Any:
        # Otherwise torch asks `packed` for an override, and a C++ exception says no, in every call.
        with torch._C.DisableTorchFunction():
            product = fbgemm(x, packed) if x.ndim > 1 else fbgemm(x[None], packed)[0]
        return product if bias is None else product.add_(bias)

    layer.cpu_linear = multiply
    if remove_weight:
        layer.weight = torch.nn.Parameter(torch.empty(0, dtype=layer.weight.dtype), requires_grad=False)


def _fits_float16(weight: Any) -> bool:
    """A small step is bound by reading the weights. FBGEMM keeps them in 16 bits, and computes in float32.

    That suits weights which were saved in 16 bits: no row may change by more than float32's own rounding.
    """
    is_matrix = weight.ndim == 2 and weight.dtype == torch.float32 and not weight.is_meta
    if not is_matrix or torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return False
    eps = torch.finfo(torch.float32).eps
    parts = weight.data.split(max(1, _CACHED_VALUES // weight.shape[1]))
    return all((rows.half().float().sub_(rows).norm(dim=1) <= eps * rows.norm(dim=1)).all() for rows in parts)


def _for_any_thread_count(linear: Linear) -> Linear:
    """vLLM keeps a oneDNN kernel for each shape and stride of the input, with the threads of its first use.

    So a step on borrowed cores would gain nothing. With another stride for each thread count, it gets its own kernel.
    """
    own_threads = torch.get_num_threads()

    def multiply(x: Any, weight: Any, bias: Any) -> Any:
        if not (borrowed := abs(torch.get_num_threads() - own_threads)):
            return linear(x, weight, bias)
        rows = x.reshape(-1, x.shape[-1])
        more_rows = int(len(rows) == 1)  # torch forgets the stride of a single row
        padded = torch.nn.functional.pad(rows, (0, _VECTOR_VALUES * borrowed, 0, more_rows))
        product = linear(padded[:, : x.shape[-1]], weight, bias)[: len(rows)]
        return product.reshape(*x.shape[:-1], product.shape[-1])

    return multiply


def use_norm_kernel() -> None:
    """vLLM has this kernel for CPUs, but uses it only on GPUs. Its eager fallback takes ten times as long."""
    norm = ir.ops.fused_add_rms_norm
    norm.register_impl("baton_cpu", supports_args=_suits_norm_kernel, inplace=True)(_fused_add_rms_norm)
    norm.set_default(["baton_cpu", "native"])


def _suits_norm_kernel(x: Any, x_residual: Any, weight: Any, epsilon: float, variance_size: int | None = None) -> bool:
    is_plain = weight is not None and variance_size is None and x.is_contiguous() and x_residual.is_contiguous()
    is_float32 = is_plain and x.dtype == x_residual.dtype == weight.dtype == torch.float32
    return is_float32 and not x.shape[-1] % _VECTOR_VALUES


def _fused_add_rms_norm(
    x: torch.Tensor,
    x_residual: torch.Tensor,
    weight: torch.Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    torch.ops._C.fused_add_rms_norm(x, x_residual, weight, epsilon)
    return x, x_residual
