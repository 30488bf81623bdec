"""The decoder's short way for plain streams gives what vLLM's output processor gives."""

import asyncio
import random

import pytest
from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind

from baton.v1.types_pb2 import Output, Usage
from tests.support.stack import api_layer

SPLIT_CHARACTERS = "naïve 🙂 日本語 <|im_end|><|im_start|> done"


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("options", [{}, {"skip_special_tokens": False, "spaces_between_special_tokens": False}])
async def test_every_field_of_every_delta_is_the_same(options, seed):
    client, rng = (await asyncio.to_thread(api_layer))._client, random.Random(seed)
    tokens = client.renderer.tokenizer.encode(SPLIT_CHARACTERS) + rng.choices(range(400), k=60)
    outputs = []
    while tokens:
        count = rng.choice((1, 1, 3))
        outputs.append(Output(token_ids=tokens[:count], usage=Usage(cached_tokens=2)))
        del tokens[:count]
    outputs[-1].finish_reason = "length"

    params = SamplingParams(max_tokens=200, output_kind=RequestOutputKind.DELTA, **options)
    short, long = (client.prepare(tokens_input([5, 6, 7], prompt="hi"), params, "id", {}).decoder for _ in range(2))
    assert short._plain
    long._plain = None
    for output in outputs:
        (ours, we_stop), (theirs, they_stop) = short.decode(output), long.decode(output)
        assert (vars(ours), we_stop) == (vars(theirs), they_stop)
