"""Prepared images, between vLLM's form and Baton's."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from blake3 import blake3
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalFlatField,
    MultiModalKwargsItem,
    MultiModalSharedField,
    PlaceholderRange,
)

from baton.v1.params_pb2 import Media, MediaInput, MediaValue
from baton.v1.types_pb2 import TokenLog
from baton.vllm_forms.arrays import array_message, tensor_of

_BATCHINGS = {"batched": MultiModalBatchedField, "flat": MultiModalFlatField, "shared": MultiModalSharedField}
_BATCHING_NAMES = {kind: name for name, kind in _BATCHINGS.items()}


def media_message(feature: MultiModalFeatureSpec) -> Media:
    place = feature.mm_position
    return Media(
        modality=feature.modality,
        identifier=feature.identifier,
        content_hash=feature.mm_hash,
        offset=place.offset,
        length=place.length,
        fills=None if place.is_embed is None else array_message(place.is_embed),
        inputs={name: _input_message(element) for name, element in feature.data.items()},
    )


def name_media(log: TokenLog, features: Sequence[MultiModalFeatureSpec]) -> None:
    """Gives each image, in both forms, an id from what the model gets of it. KV and encoder outputs go by that id.

    vLLM's own id may be a counter or chosen by the client, and leaves out the processor's settings.
    """
    scope = json.dumps([log.params.cache_salt, log.adapter.engine_name, log.adapter.path]).encode()
    for media, feature in zip(log.params.media, features, strict=True):
        media.identifier, media.content_hash, media.offset = "", "", 0
        name = blake3(scope).update(media.SerializeToString(deterministic=True)).hexdigest()
        media.identifier = media.content_hash = feature.identifier = feature.mm_hash = name
        media.offset = feature.mm_position.offset


def feature_of(media: Media) -> MultiModalFeatureSpec:
    fills = tensor_of(media.fills) if media.HasField("fills") else None
    return MultiModalFeatureSpec(
        data=MultiModalKwargsItem({name: _element_of(each) for name, each in media.inputs.items()}),
        modality=media.modality,
        identifier=media.identifier,
        mm_position=PlaceholderRange(offset=media.offset, length=media.length, is_embed=fills),
        mm_hash=media.content_hash or None,
    )


def _input_message(element: MultiModalFieldElem) -> MediaInput:
    options = {field.name: getattr(element.field, field.name) for field in dataclasses.fields(element.field)}
    return MediaInput(
        value=_value_message(element.data),
        batching=_BATCHING_NAMES[type(element.field)],
        batching_options=json.dumps(options, default=_plain),
    )


def _plain(value: Any) -> Any:
    """The options hold slices, whose bounds may be tensors."""
    return {"slice": [value.start, value.stop, value.step]} if isinstance(value, slice) else int(value)


def _element_of(given: MediaInput) -> MultiModalFieldElem:
    options = json.loads(given.batching_options, object_hook=lambda it: slice(*it["slice"]) if "slice" in it else it)
    return MultiModalFieldElem(data=_value_of(given.value), field=_BATCHINGS[given.batching](**options))


def _value_message(value: Any) -> MediaValue:
    match value:
        case None:
            return MediaValue(nothing=True)
        case int():
            return MediaValue(integer=int(value))
        case float():
            return MediaValue(real=value)
        case list() | tuple():
            return MediaValue(items=map(_value_message, value))
    return MediaValue(array=array_message(value))


def _value_of(value: MediaValue) -> Any:
    match value.WhichOneof("leaf"):
        case None:
            return list(map(_value_of, value.items))
        case "nothing":
            return None
        case "array":
            return tensor_of(value.array)
        case number:
            return getattr(value, number)
