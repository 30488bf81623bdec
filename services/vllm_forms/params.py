"""Converts a request's parameters between vLLM's form and Baton's, so routers and workers can run different vLLMs."""

import json
from typing import Any

from google.protobuf.message import Message
from vllm import PoolingParams, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RepetitionDetectionParams, StructuredOutputsParams
from vllm.v1.engine import EngineCoreRequest

from baton.v1.params_pb2 import Grammar, Phrase, PoolingRules, RepetitionLimit, RequestParams, SamplingRules
from baton.v1.types_pb2 import Adapter, TokenLog
from baton.vllm_forms.media import feature_of, media_message

_OWN_NAMES = ("eos_token_id", "ending_token_ids", "bad_words", "repetition_detection")
# These fields have the same names in vLLM.
SAMPLING_FIELDS = tuple(name for name in SamplingRules.DESCRIPTOR.fields_by_name if name not in _OWN_NAMES)
GRAMMAR_FIELDS = tuple(name for name in Grammar.DESCRIPTOR.fields_by_name if name != "backend")
POOLING_FIELDS = tuple(PoolingRules.DESCRIPTOR.fields_by_name)
_DEFAULTS = SamplingParams()


def params_message(request: EngineCoreRequest) -> RequestParams:
    media = map(media_message, request.mm_features or ())
    if pooling := request.pooling_params:
        return RequestParams(
            pooling=PoolingRules(**{name: getattr(pooling, name) for name in POOLING_FIELDS}),
            media=media,
            cache_salt=request.cache_salt,
            extra_arguments=_json(pooling.extra_kwargs),
        )
    params = request.sampling_params
    rules = SamplingRules(
        **{name: value for name in SAMPLING_FIELDS if (value := getattr(params, name)) != getattr(_DEFAULTS, name)},
        eos_token_id=params.eos_token_id,
        ending_token_ids=params.all_stop_token_ids,
        bad_words=[Phrase(ids=word) for word in params.bad_words_token_ids or ()],
        repetition_detection=params.repetition_detection and RepetitionLimit(**vars(params.repetition_detection)),
    )
    return RequestParams(
        sampling=rules,
        grammar=params.structured_outputs and _grammar_message(params.structured_outputs),
        media=media,
        cache_salt=request.cache_salt,
        reasoning_ended=request.reasoning_ended,
        reasoning_options=_json(request.reasoning_parser_kwargs),
        extra_arguments=_json(params.extra_args),
    )


def engine_request(log: TokenLog) -> EngineCoreRequest:
    """Builds vLLM's request from a token log. The caller fills in its ids and its prompt."""
    given, pooling = log.params, None
    if given.HasField("pooling"):
        pooling = PoolingParams(**_given(given.pooling), extra_kwargs=json.loads(given.extra_arguments or "null"))
    return EngineCoreRequest(
        request_id="",
        prompt_token_ids=None,
        mm_features=list(map(feature_of, given.media)) or None,
        sampling_params=None if pooling else _sampling_of(log),
        pooling_params=pooling,
        arrival_time=0.0,
        lora_request=lora_request(log.adapter) if log.HasField("adapter") else None,
        cache_salt=given.cache_salt if given.HasField("cache_salt") else None,
        data_parallel_rank=None,
        reasoning_ended=given.reasoning_ended if given.HasField("reasoning_ended") else None,
        reasoning_parser_kwargs=json.loads(given.reasoning_options or "null"),
    )


def lora_request(adapter: Adapter) -> LoRARequest:
    return LoRARequest(adapter.engine_name, adapter.engine_id, adapter.path)


def _sampling_of(log: TokenLog) -> SamplingParams:
    given, rules = log.params, log.params.sampling
    fields = _given(rules, SAMPLING_FIELDS)
    if rules.HasField("repetition_detection"):
        fields["repetition_detection"] = RepetitionDetectionParams(**_given(rules.repetition_detection))
    return SamplingParams(
        **fields,
        max_tokens=log.max_tokens,
        structured_outputs=_grammar_of(given.grammar) if given.HasField("grammar") else None,
        extra_args=json.loads(given.extra_arguments or "null"),
        watermarking=False,
        _eos_token_id=rules.eos_token_id if rules.HasField("eos_token_id") else None,
        _all_stop_token_ids=set(rules.ending_token_ids),
        _bad_words_token_ids=[list(word.ids) for word in rules.bad_words] or None,
    )


def _grammar_message(grammar: StructuredOutputsParams) -> Grammar:
    fields = {name: getattr(grammar, name) for name in GRAMMAR_FIELDS}
    if isinstance(grammar.json, dict):
        fields["json"] = json.dumps(grammar.json)
    return Grammar(**fields, backend=grammar._backend)


def _grammar_of(message: Grammar) -> StructuredOutputsParams:
    grammar = StructuredOutputsParams(**_given(message, GRAMMAR_FIELDS))
    grammar._backend = message.backend
    return grammar


def _given(message: Message, names: tuple[str, ...] | None = None) -> dict[str, Any]:
    """The fields that are set, as plain Python."""
    return {
        field.name: (dict(value) if field.message_type else list(value)) if field.is_repeated else value
        for field, value in message.ListFields()
        if names is None or field.name in names
    }


def _json(value: Any) -> str:
    return "" if value is None else json.dumps(value)
