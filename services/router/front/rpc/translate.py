"""Converts between the Inference API's messages and the JSON of the HTTP API."""

import base64
import math
from typing import Any

import msgspec
import numpy as np

from baton.common.errors import RequestError
from baton.common.settings import Limits
from baton.router.front.http.limits import check_shape
from baton.v1 import inference_pb2 as pb

AnyRequest = pb.CompleteRequest | pb.StreamCompleteRequest | pb.EmbedRequest | pb.RerankRequest


def to_http(request: AnyRequest, limits: Limits) -> tuple[str, dict[str, Any]]:
    """Returns the HTTP route and the body for it."""
    if isinstance(request, pb.CompleteRequest | pb.StreamCompleteRequest):
        return _completion_call(request, limits)
    body = _extra_fields(request.extra_json or "{}", "extra_json", limits) | {"model": request.model or None}
    if request.service_tier:
        body["service_tier"] = request.service_tier
    if isinstance(request, pb.RerankRequest):
        return "/rerank", body | {"query": request.query, "documents": list(request.documents)}
    as_floats = {"encoding_format": "base64", "embed_dtype": "float32", "endianness": "little"}
    return "/v1/embeddings", body | as_floats | {"input": list(request.inputs)}


def embed_response(body: bytes) -> bytes:
    reply = msgspec.json.decode(body)
    vectors = (np.frombuffer(base64.b64decode(each["embedding"]), "<f4").tolist() for each in reply["data"])
    usage = pb.TokenUsage(prompt_tokens=reply["usage"]["prompt_tokens"])
    embeddings = [pb.Embedding(values=vector) for vector in vectors]
    return pb.EmbedResponse(**_model_and_tier(reply), embeddings=embeddings, usage=usage).SerializeToString()


def rerank_response(body: bytes) -> bytes:
    reply = msgspec.json.decode(body)
    results = [pb.RankedDocument(index=each["index"], score=each["relevance_score"]) for each in reply["results"]]
    usage = pb.TokenUsage(prompt_tokens=reply["usage"]["prompt_tokens"])
    return pb.RerankResponse(**_model_and_tier(reply), results=results, usage=usage).SerializeToString()


def _model_and_tier(reply: dict[str, Any]) -> dict[str, Any]:
    return {"model": reply["model"], "service_tier": reply.get("service_tier")}


def _extra_fields(text: str, name: str, limits: Limits) -> dict[str, Any]:
    check_shape(text.encode(), limits)
    try:
        return msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(400, f"{name} is not a JSON object: {error}") from None


def _completion_call(
    request: pb.CompleteRequest | pb.StreamCompleteRequest, limits: Limits
) -> tuple[str, dict[str, Any]]:
    stream = isinstance(request, pb.StreamCompleteRequest)
    body: dict[str, Any] = {
        field.name: list(value) if field.is_repeated else value for field, value in request.sampling.ListFields()
    }
    for name, value in body.items():
        if isinstance(value, float) and not math.isfinite(value):  # as JSON it would be null, and so the default
            raise RequestError(400, f"sampling.{name} must be a finite number")
    body = _extra_fields(body.pop("extra_json", "{}"), "sampling.extra_json", limits) | body
    body |= {"model": request.model or None, "stream": stream, "return_token_ids": True}
    if stream:
        body["stream_options"] = {"include_usage": True}
    prompt = request.prompt
    match prompt.WhichOneof("prompt"):
        case "text":
            return "/v1/completions", body | {"prompt": prompt.text}
        case "token_ids":
            return "/v1/completions", body | {"prompt": list(prompt.token_ids.ids)}
        case "chat":
            if request.sampling.HasField("logprobs"):
                body |= {"logprobs": True, "top_logprobs": request.sampling.logprobs}
            return "/v1/chat/completions", body | {"messages": [_message(each) for each in prompt.chat.messages]}
    raise RequestError(400, "prompt needs one of text, chat and token_ids")


def _message(message: pb.ChatMessage) -> dict[str, Any]:
    result: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.image_urls:
        images = [{"type": "image_url", "image_url": {"url": url}} for url in message.image_urls]
        result["content"] = [*images, {"type": "text", "text": message.content}]
    if message.tool_calls:
        result["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
    if message.tool_call_id:
        result["tool_call_id"] = message.tool_call_id
    return result


def from_http(reply: dict[str, Any]) -> dict[str, Any]:
    """The fields that a unary response and a stream's message share."""
    fields = {"id": reply["id"], **_model_and_tier(reply), "choices": [_completion(each) for each in reply["choices"]]}
    if usage := reply.get("usage"):
        fields["usage"] = pb.TokenUsage(
            prompt_tokens=usage["prompt_tokens"],
            completion_tokens=usage["completion_tokens"],
            cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        )
    return fields


def _completion(choice: dict[str, Any]) -> pb.Completion:
    message = choice.get("message") or choice.get("delta") or {}
    return pb.Completion(
        index=choice["index"],
        text=choice.get("text") or message.get("content") or "",
        token_ids=choice.get("token_ids"),
        logprobs=_logprobs(choice.get("logprobs") or {}),
        finish_reason=choice.get("finish_reason") or "",
        reasoning=message.get("reasoning") or "",
        tool_calls=[
            pb.ToolCall(index=call.get("index", position), id=call.get("id"), **(call.get("function") or {}))
            for position, call in enumerate(message.get("tool_calls") or ())
        ],
    )


def _logprobs(logprobs: dict[str, Any]) -> list[pb.TokenLogprob]:
    if "tokens" in logprobs:
        rows = zip(logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
        return [pb.TokenLogprob(token=token, logprob=logprob, alternatives=top) for token, logprob, top in rows]
    return [
        pb.TokenLogprob(
            token=entry["token"],
            logprob=entry["logprob"],
            alternatives={other["token"]: other["logprob"] for other in entry.get("top_logprobs") or ()},
        )
        for entry in logprobs.get("content") or ()
    ]
