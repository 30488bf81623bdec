"""gRPC servers and channels, set up alike everywhere."""

import hmac
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from baton.common.errors import StartError
from baton.common.network import join_address
from baton.common.tls import CLUSTER_NAME, Certificates

_TOKEN_KEY = "baton-worker-token"
_HEALTH = "grpc.health.v1.Health"
# Far above the default 4 MiB, which one image's tensors or a long prompt's logprobs would pass.
_WORKER_MESSAGE_BYTES = 1 << 30
# A peer that has frozen is dropped, and with it the jobs that it owned.
KEEPALIVE = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
# A worker can write only one window ahead of a router that is behind. Its further steps then share one message, which
# costs the router far less than reading them one by one. But a message that is longer than the window waits for a
# round trip, so the window is small only on loopback.
_LOOPBACK_WINDOW_BYTES = 1 << 10
_NETWORK_WINDOW_BYTES = 64 << 10
_LOOPBACK_PREFIXES = ("127.", "[::1]:", "localhost:")

Metadata = tuple[tuple[str, str], ...]
Check = Callable[[Metadata], str | None]  # why a call with this metadata is refused


def _window(size: int) -> list[tuple[str, int]]:
    """Fixes the window, or gRPC would buffer megabytes of a call that nobody reads. One long message still fits."""
    return [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", size)]


def worker_metadata(token: str | None) -> Metadata:
    return ((_TOKEN_KEY, token),) if token else ()


def worker_channel(address: str, tls: Certificates | None) -> grpc.aio.Channel:
    options: list[tuple[str, int | str]] = [
        *KEEPALIVE,
        *_window(_LOOPBACK_WINDOW_BYTES if address.startswith(_LOOPBACK_PREFIXES) else _NETWORK_WINDOW_BYTES),
        ("grpc.max_receive_message_length", _WORKER_MESSAGE_BYTES),
        ("grpc.initial_reconnect_backoff_ms", 200),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),
    ]
    if tls is None:
        return grpc.aio.insecure_channel(address, options)
    # Workers' addresses change too often to be in their certificates.
    options.append(("grpc.ssl_target_name_override", CLUSTER_NAME))
    return grpc.aio.secure_channel(address, tls.channel_credentials(), options)


def status_text(message: str) -> str:
    """Shortens a message to fit gRPC's trailers, which hold 8 KiB and take three bytes for each one outside ASCII."""
    return message.encode(errors="replace")[:2000].decode(errors="ignore")


class RpcServer:
    """A server with standard health and reflection. Add servicers to `server`, then `start`.

    Workers give their `token`, and routers a `check` of their keys.
    """

    def __init__(
        self,
        *,
        token: str | None = None,
        check: Check | None = None,
        on_refusal: Callable[[], object] = lambda: None,
        max_message_bytes: int = _WORKER_MESSAGE_BYTES,
        shared_port: bool = False,
        idle_seconds: int | None = None,
    ) -> None:
        options = [
            *KEEPALIVE,
            ("grpc.max_receive_message_length", max_message_bytes),
            ("grpc.http2.max_ping_strikes", 0),  # or a long call ends in "too many pings"
            ("grpc.max_connection_idle_ms", idle_seconds * 1000 if idle_seconds else 2**31 - 1),
            ("grpc.so_reuseport", int(shared_port)),
        ]
        self._health = health.aio.HealthServicer()
        guards = []
        if token:
            guards.append(_Guard(_token_check(token), on_refusal, self._health, may_watch=False))
        if check:  # clients' load balancers watch its health, and send no key
            guards.append(_Guard(check, on_refusal, self._health, may_watch=True))
            options += _window(_NETWORK_WINDOW_BYTES)
        self.server = grpc.aio.server(options=options, interceptors=guards)
        self._services: Sequence[str] = ()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)

    async def start(
        self, host: str, port: int, services: Sequence[str], credentials: grpc.ServerCredentials | None = None
    ) -> None:
        self._services = services
        reflection.enable_server_reflection([*services, _HEALTH, reflection.SERVICE_NAME], self.server)
        address = join_address(host, port)
        try:
            if credentials:
                self.server.add_secure_port(address, credentials)
            else:
                self.server.add_insecure_port(address)
        except RuntimeError:
            raise StartError(f"cannot listen on {address}: the port is taken") from None
        await self.set_serving(False)
        await self.server.start()

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ("", *self._services):
            await self._health.set(service, statuses.SERVING if serving else statuses.NOT_SERVING)


def _token_check(token: str) -> Check:
    def check(metadata: Metadata) -> str | None:
        is_right = hmac.compare_digest(dict(metadata).get(_TOKEN_KEY, "").encode(), token.encode())
        return None if is_right else "the worker token is missing or wrong"

    return check


class _Guard(grpc.aio.ServerInterceptor):
    """Reads no message of a caller that fails the check, as gRPC would hold all of it in memory first.

    Probes have no credentials, so they get the server's health, whichever service their message may name.
    """

    def __init__(self, check: Check, on_refusal: Callable[[], object], health_service: Any, *, may_watch: bool) -> None:
        self._check = check
        self._on_refusal = on_refusal
        self._health = health_service
        self._may_watch = may_watch

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        if (why := self._check(handler_call_details.invocation_metadata)) is None:
            return await continuation(handler_call_details)
        method, serialize = handler_call_details.method, health_pb2.HealthCheckResponse.SerializeToString

        async def answer(unread: Any, context: grpc.aio.ServicerContext[Any, Any]) -> None:
            if method == f"/{_HEALTH}/Check":
                await context.write(await self._health.Check(health_pb2.HealthCheckRequest(), context))
            elif method == f"/{_HEALTH}/Watch" and self._may_watch:
                await self._health.Watch(health_pb2.HealthCheckRequest(), context)
            else:
                self._on_refusal()
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, why)

        return grpc.stream_stream_rpc_method_handler(answer, None, serialize)
