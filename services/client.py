"""A small typed client for the gRPC API. Errors are `grpc.RpcError`, with the usual status codes."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

import grpc

from baton.common.rpc import KEEPALIVE
from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceServiceStub

# Text, token ids, or chat messages with the fields of `ChatMessage`.
PromptLike: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]]

_RESUME_ATTEMPTS = 30


class Client:
    """`options` are the fields of `Sampling`, or any other field of the HTTP API."""

    def __init__(
        self,
        address: str,
        *,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        timeout: float = 600,
    ) -> None:
        options = [*KEEPALIVE, ("grpc.max_receive_message_length", 1 << 30), ("grpc.max_reconnect_backoff_ms", 1000)]
        self._channel = (
            grpc.secure_channel(address, credentials, options)
            if credentials
            else grpc.insecure_channel(address, options)
        )
        self._stub = InferenceServiceStub(self._channel)
        self._api_key = api_key
        self._timeout = timeout
        self.last_request_id: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def complete(
        self, prompt: PromptLike, *, model: str = "", idempotency_key: str | None = None, **options: Any
    ) -> pb.CompleteResponse:
        request = pb.CompleteRequest(model=model, prompt=_prompt(prompt), sampling=_sampling(options))
        response, call = self._stub.Complete.with_call(request, self._timeout, self._metadata(idempotency_key))
        self._note_id(call)
        return response

    def stream(
        self, prompt: PromptLike, *, model: str = "", idempotency_key: str | None = None, **options: Any
    ) -> Iterator[pb.StreamCompleteResponse]:
        """With an `idempotency_key`, a broken stream resumes by itself. Closing the iterator cancels the call."""
        request = pb.StreamCompleteRequest(model=model, prompt=_prompt(prompt), sampling=_sampling(options))
        last_event_id, attempts = "", 0
        while True:
            call = self._stub.StreamComplete(request, self._timeout, self._metadata(idempotency_key, last_event_id))
            try:
                self._note_id(call)
                for message in call:
                    last_event_id, attempts = message.event_id, 0
                    yield message
                return
            except grpc.RpcError:
                attempts += 1
                if not idempotency_key or call.code() != grpc.StatusCode.UNAVAILABLE or attempts > _RESUME_ATTEMPTS:
                    raise
                time.sleep(1)
            finally:
                call.cancel()

    def cancel(self, request_id: str) -> None:
        self._stub.Cancel(pb.CancelRequest(request_id=request_id), self._timeout, self._metadata())

    def embed(self, inputs: str | Sequence[str], *, model: str = "", **options: Any) -> pb.EmbedResponse:
        texts = [inputs] if isinstance(inputs, str) else inputs
        request = pb.EmbedRequest(model=model, inputs=texts, extra_json=json.dumps(options))
        response, call = self._stub.Embed.with_call(request, self._timeout, self._metadata())
        self._note_id(call)
        return response

    def rerank(self, query: str, documents: Sequence[str], *, model: str = "", **options: Any) -> pb.RerankResponse:
        request = pb.RerankRequest(model=model, query=query, documents=documents, extra_json=json.dumps(options))
        response, call = self._stub.Rerank.with_call(request, self._timeout, self._metadata())
        self._note_id(call)
        return response

    def model_info(self, model: str = "") -> pb.GetModelInfoResponse:
        return self._stub.GetModelInfo(pb.GetModelInfoRequest(model=model), self._timeout, self._metadata())

    def _note_id(self, call: grpc.Call) -> None:
        self.last_request_id = next(
            (str(value) for key, value in call.initial_metadata() if key == "x-request-id"), None
        )

    def _metadata(self, idempotency_key: str | None = None, last_event_id: str = "") -> tuple[tuple[str, str], ...]:
        pairs = {
            "authorization": self._api_key and f"Bearer {self._api_key}",
            "idempotency-key": idempotency_key,
            "last-event-id": last_event_id,
        }
        return tuple((key, value) for key, value in pairs.items() if value)


def _prompt(prompt: PromptLike) -> pb.Prompt:
    if isinstance(prompt, str):
        return pb.Prompt(text=prompt)
    items: list[Any] = list(prompt)
    if items and isinstance(items[0], Mapping):
        return pb.Prompt(chat=pb.Chat(messages=[pb.ChatMessage(**message) for message in items]))
    return pb.Prompt(token_ids=pb.TokenIds(ids=items))


def _sampling(options: dict[str, Any]) -> pb.Sampling:
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]  # or protobuf would take each character for a stop string
    extra = {name: options.pop(name) for name in list(options) if name not in pb.Sampling.DESCRIPTOR.fields_by_name}
    if extra:
        options["extra_json"] = json.dumps(extra)
    return pb.Sampling(**options)
