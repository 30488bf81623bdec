"""Arrays and logprobs, between vLLM's forms and Baton's."""

from typing import Any

import numpy as np
import torch

from baton.v1.params_pb2 import Array
from baton.v1.types_pb2 import Logprobs


def array_message(values: Any) -> Array:
    if isinstance(values, np.ndarray):
        return Array(dtype=values.dtype.name, shape=values.shape, data=values.tobytes())
    data = values.contiguous().view(-1).view(torch.uint8).numpy().tobytes()  # numpy has no bfloat16
    return Array(dtype=str(values.dtype).removeprefix("torch."), shape=values.shape, data=data)


def tensor_of(array: Array) -> Any:
    dtype, shape = getattr(torch, array.dtype), tuple(array.shape)
    data = bytearray(array.data)
    return torch.frombuffer(data, dtype=dtype).view(shape) if data else torch.empty(shape, dtype=dtype)


def write_logprobs(columns: Any, into: Logprobs) -> None:
    for array, values in zip((into.token_ids, into.logprobs, into.ranks), columns, strict=False):
        array.CopyFrom(array_message(values))


def logprob_columns(logprobs: Logprobs) -> list[Any]:
    arrays = logprobs.token_ids, logprobs.logprobs, logprobs.ranks
    return [np.frombuffer(array.data, array.dtype).reshape(array.shape) for array in arrays]
