"""A request and its logprobs, through Baton's own messages and back."""

import asyncio

import msgspec
import numpy as np
import pytest
import torch
from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalFlatField,
    MultiModalKwargsItem,
    MultiModalSharedField,
    PlaceholderRange,
)
from vllm.sampling_params import RepetitionDetectionParams, StructuredOutputsParams

from baton.v1.types_pb2 import Logprobs, TokenLog
from baton.vllm_forms.arrays import logprob_columns, write_logprobs
from baton.vllm_forms.media import feature_of, media_message, name_media
from baton.vllm_forms.params import engine_request
from tests.support.stack import api_layer

PARAMETERS = [
    {},
    {"temperature": 0, "ignore_eos": True, "logprobs": 0, "prompt_logprobs": 0},
    {"temperature": 0.3, "top_p": 0.5, "top_k": -1, "min_p": 0.1, "seed": 0, "min_tokens": 3},
    {"seed": -(2**63), "presence_penalty": -1.5, "frequency_penalty": 2, "repetition_penalty": 1.1},
    {"stop_token_ids": [0, 9], "allowed_token_ids": [4, 0], "logit_bias": {0: -100.0, 7: 0.5}},
    {"logprobs": 2, "logprob_token_ids": [3, 4], "extra_args": {"mine": [1, "é", 0.5]}},
    {"repetition_detection": RepetitionDetectionParams(max_pattern_size=4, min_count=3)},
    {"structured_outputs": StructuredOutputsParams(regex="a+", whitespace_pattern=" ")},
    {"structured_outputs": StructuredOutputsParams(json='{"type": "integer"}', disable_any_whitespace=True)},
    {"structured_outputs": StructuredOutputsParams(json_object=True)},
    {"structured_outputs": StructuredOutputsParams(choice=["a", "b"])},
    {"bad_words": ["Hello there", "no"]},
]


@pytest.mark.parametrize("fields", PARAMETERS)
async def test_the_engine_gets_the_parameters_that_vllm_would_give_it(fields):
    client, prompt = (await asyncio.to_thread(api_layer))._client, tokens_input([5, 6], cache_salt="salt")
    options = {"reasoning_ended": False, "reasoning_parser_kwargs": {"chat_template_kwargs": {"think": True}}}
    log = client.prepare(prompt, SamplingParams(**fields), "id", options).log
    ours = engine_request(TokenLog.FromString(log.SerializeToString()))
    theirs = client.input_processor.process_inputs("id", prompt, SamplingParams(**fields), ("generate",))
    theirs.sampling_params.bad_words = []  # an engine reads their tokens
    if grammar := theirs.sampling_params.structured_outputs:
        grammar._backend_was_auto = False
    assert msgspec.structs.asdict(ours.sampling_params) == msgspec.structs.asdict(theirs.sampling_params)
    assert (ours.cache_salt, ours.reasoning_ended, ours.reasoning_parser_kwargs) == ("salt", *options.values())


def test_an_image_keeps_its_values_and_its_batching():
    pixels = torch.arange(24).view(2, 3, 4).transpose(0, 2).to(torch.bfloat16)
    inputs = {
        "pixels": (pixels, MultiModalFlatField(slices=[(slice(None), slice(0, 3))], dim=1)),
        "grid": (torch.tensor(3), MultiModalBatchedField(keep_on_cpu=True)),
        "nested": ([torch.zeros(0, 2), [1, 0.5], []], MultiModalSharedField(batch_size=2)),
        "absent": (None, MultiModalFlatField(slices=[slice(torch.tensor(1), 2)])),
    }
    item = MultiModalKwargsItem({name: MultiModalFieldElem(*each) for name, each in inputs.items()})
    place = PlaceholderRange(offset=2, length=3, is_embed=torch.tensor([True, False, True]))
    back = feature_of(media_message(MultiModalFeatureSpec(item, "image", "digest", place, "hash")))
    assert (back.modality, back.identifier, back.mm_hash, back.mm_position) == ("image", "digest", "hash", place)
    assert (back.data["pixels"].data.dtype, back.data["pixels"].data.tolist()) == (torch.bfloat16, pixels.tolist())
    assert (back.data["grid"].data.tolist(), back.data["absent"].data) == (3, None)
    assert (back.data["nested"].data[0].shape, back.data["nested"].data[1:]) == ((0, 2), [[1, 0.5], []])
    assert {name: each.field for name, each in back.data.items()} == {
        "pixels": MultiModalFlatField(slices=[[slice(None), slice(0, 3)]], dim=1),
        "grid": inputs["grid"][1],
        "nested": inputs["nested"][1],
        "absent": MultiModalFlatField(slices=[slice(1, 2)]),
    }


def test_an_image_is_named_by_what_the_model_gets_and_whose_it_is():
    def name(pixel=0.0, vllms_id="renderer0-mm-1-image-0", offset=2, salt="team", adapter=""):
        item = MultiModalKwargsItem({"pixels": MultiModalFieldElem(torch.tensor([pixel]), MultiModalBatchedField())})
        feature = MultiModalFeatureSpec(item, "image", vllms_id, PlaceholderRange(offset, 3), vllms_id)
        log = TokenLog(params={"media": [media_message(feature)], "cache_salt": salt}, adapter={"engine_name": adapter})
        name_media(log, [feature])
        for_engine = feature_of(log.params.media[0])
        assert (for_engine.identifier, for_engine.mm_position) == (feature.identifier, feature.mm_position)
        return feature.identifier

    assert name() == name(vllms_id="renderer3-mm-9-image-0") == name(offset=7)
    assert len({name(), name(pixel=1e-9), name(salt="other"), name(adapter="tower@0")}) == 4


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
@pytest.mark.parametrize("rows", [0, 2])
def test_logprobs_keep_their_values(convert, rows):
    columns = [convert(each)[:rows] for each in ([[7, 8], [9, 7]], [[-0.5, -np.inf], [-2.0, 0.0]], [1, 40000])]
    write_logprobs(columns, message := Logprobs())
    assert [(each.shape, each.tolist()) for each in logprob_columns(message)] == [
        (tuple(each.shape), each.tolist()) for each in columns
    ]
