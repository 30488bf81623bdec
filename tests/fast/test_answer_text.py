"""An answer's text is vLLM's, and never repeats the prompt."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from vllm import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from baton.common.budget import Budget
from baton.common.settings import Limits
from baton.frontend.decoder import VllmDecoder
from baton.v1.types_pb2 import Output

ANSWER = " a 日本 b"


def byte_level():
    """A tokenizer like GPT-2's, with one token for each byte."""
    tokenizer = Tokenizer(models.BPE({each: id for id, each in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return tokenizer


def byte_fallback():
    """A tokenizer like Llama 2's. If a run of byte tokens is not UTF-8, it decodes none of the run."""
    tokens = [*" ab", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({each: id for id, each in enumerate(tokens)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    return tokenizer


@pytest.fixture(params=[byte_level, byte_fallback])
def tokenizer(request):
    return PreTrainedTokenizerFast(tokenizer_object=request.param())


def request_for(prompt):
    return EngineCoreRequest("id", prompt, None, SamplingParams(), None, 0.0, None, None, None, external_req_id="id")


def our_text(tokenizer, prompt):
    decoder = VllmDecoder(request_for(prompt), None, tokenizer, 1, Budget(Limits()))
    return decoder.decode(Output(finish_reason="length"), tokenizer.encode(ANSWER))[0].outputs[0].text


def test_after_whole_characters_the_text_is_vllms(tokenizer):
    rng = random.Random(0)
    for _ in range(200):
        alphabet = rng.choice(["ab é語🙂", "é語🙂"])
        prompt = tokenizer.encode("".join(rng.choices(alphabet, k=rng.randint(1, 40))))
        vllm = IncrementalDetokenizer.from_new_request(tokenizer, request_for(prompt))
        vllm.update(tokenizer.encode(ANSWER), False)
        assert our_text(tokenizer, prompt) == vllm.output_text == ANSWER


@pytest.mark.parametrize("text", ["a b 🙂", "a b " * 20 + "🙂", "語" * 20 + "🙂"], ids=["short", "long", "all bytes"])
@pytest.mark.parametrize("missing_bytes", [1, 2, 3])
def test_after_a_part_of_a_character_the_prompt_is_not_repeated(tokenizer, text, missing_bytes):
    assert our_text(tokenizer, tokenizer.encode(text)[:-missing_bytes]) == ANSWER


@pytest.mark.parametrize("count", [1, 20])
def test_after_replacement_characters_the_prompt_is_not_repeated(tokenizer, count):
    assert our_text(tokenizer, tokenizer.encode("a b " + "\ufffd" * count)).lstrip() == ANSWER.lstrip()
