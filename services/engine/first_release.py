"""For a router of Baton's first release, whose logs and logprobs are vLLM's own structures as MessagePack.

Such a router takes only workers with vLLM 0.32.0.
"""

import sys
from typing import Any

from vllm import envs
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from baton.common.errors import StartError

if envs.VLLM_ALLOW_INSECURE_SERIALIZATION:
    raise StartError("VLLM_ALLOW_INSECURE_SERIALIZATION would unpickle data from the network; unset it")

_encoder = MsgpackEncoder(size_threshold=sys.maxsize)  # tensors inline, so one value is one buffer

decode_request = MsgpackDecoder(EngineCoreRequest).decode


def encode_logprobs(value: Any) -> bytes:
    return b"" if value is None else bytes(_encoder.encode(value)[0])
