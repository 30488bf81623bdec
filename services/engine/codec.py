"""The opaque fields of the protos: vLLM's own structures as MessagePack, which is never unpickled."""

import sys
from typing import Any

from vllm import envs
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.outputs import LogprobsLists, LogprobsTensors
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from baton.common.errors import StartError

if envs.VLLM_ALLOW_INSECURE_SERIALIZATION:
    raise StartError("VLLM_ALLOW_INSECURE_SERIALIZATION would unpickle data from the network; unset it")

_encoder = MsgpackEncoder(size_threshold=sys.maxsize)  # tensors inline, so one value is one buffer

decode_request = MsgpackDecoder(EngineCoreRequest).decode
decode_logprobs = MsgpackDecoder(LogprobsLists).decode
decode_prompt_logprobs = MsgpackDecoder(LogprobsTensors).decode


def encode(value: Any) -> bytes:
    (buffer,) = _encoder.encode(value)
    return bytes(buffer)
