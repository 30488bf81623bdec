"""vLLM's NIXL connector, used only to read blocks. Baton's pins decide how long the holder keeps them."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector import NixlPullConnector
from vllm.platforms import current_platform
from vllm.v1.request import Request

from baton.common.network import listen
from baton.engine.jobs.sharing import shareable_tokens
from baton.engine.kv.cache_layout import keeps_every_token
from baton.engine.kv.fetches import has_unread_handle
from baton.engine.kv.read_clock import ReadClock, ReadTimes
from baton.engine.platform.hooks import hook
from baton.engine.platform.patches import nixl_agent_without_spinning

# After a read, vLLM sends the holder a notice that starts with the handle's request id. The holder's vLLM does not know
# Baton's pins, and would log an error. With this prefix it takes the notice for a heartbeat, which it ignores.
_HEARTBEAT_PREFIX = "HB:"


class NixlConnector(NixlPullConnector):
    """Keeps its parent's public name, as vLLM configures itself by it."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        # A GPU's worker has cores to spare, so there NIXL runs as vLLM ships it.
        has_cpu_agent = role == KVConnectorRole.WORKER and current_platform.is_cpu()
        with nixl_agent_without_spinning() if has_cpu_agent else contextlib.nullcontext():
            super().__init__(vllm_config, role, kv_cache_config)
        if role == KVConnectorRole.SCHEDULER:
            # vLLM's variable for this port is part of its compile cache's key, so each port would compile anew.
            self.connector_scheduler.side_channel_port = vllm_config.kv_transfer_config.kv_connector_extra_config[
                "port"
            ]
        self._clock = ReadClock()
        self.before_free: Callable[[Request, tuple[list[int], ...]], None] | None = None
        self._can_copy = keeps_every_token(kv_cache_config)

    # In the scheduler's process.

    @hook
    def set_xfer_handshake_metadata_pp_aware(self, metadata: Any) -> None:
        """The parent would wait for ever on a port that was taken while the model loaded."""
        listen(self.connector_scheduler.side_channel_host, self.connector_scheduler.side_channel_port).close()
        super().set_xfer_handshake_metadata_pp_aware(metadata)

    def endpoint(self) -> bytes:
        side, parallel = self.connector_scheduler, self._vllm_config.parallel_config
        sizes = side.transfer_tp_size, parallel.decode_context_parallel_size, parallel.pipeline_parallel_size
        return msgspec.msgpack.encode((self.engine_id, side.side_channel_host, side.side_channel_port, *sizes))

    def handle(self, name: str, block_ids: Sequence[list[int]], tokens: int) -> dict[str, Any]:
        """Builds the `kv_transfer_params` with which a reader fetches pinned blocks, given by group of layers."""
        side, parallel = self.connector_scheduler, self._vllm_config.parallel_config
        return {
            "do_remote_prefill": True,
            "remote_block_ids": side.get_exchange_clipped_blocks(tuple(block_ids)),
            "remote_engine_id": self.engine_id,
            "remote_request_id": _HEARTBEAT_PREFIX + name,
            "remote_host": side.side_channel_host,
            "remote_port": side.side_channel_port,
            "tp_size": side.transfer_tp_size,
            "dcp_size": parallel.decode_context_parallel_size,
            "pp_size": parallel.pipeline_parallel_size,
            "remote_num_tokens": tokens,
        }

    @hook
    def on_new_request(self, request: Request) -> None:
        """The parent starts heartbeats for its leases. Baton's workers renew their own."""

    @hook
    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int, bool]:
        state = request.baton
        if has_unread_handle(request):
            # What the handle covers, which may be more than the prompt.
            state.fetched_tokens = max(0, request.kv_transfer_params["remote_num_tokens"] - num_computed_tokens)
            return state.fetched_tokens, state.fetched_tokens > 0
        state.copy_tokens = range(num_computed_tokens, shareable_tokens(request) if self._can_copy else 0)
        return len(state.copy_tokens), False

    @hook
    def request_finished_all_groups(self, request: Request, block_ids: tuple[list[int], ...]) -> Any:
        if self.before_free:
            self.before_free(request, block_ids)
        return super().request_finished_all_groups(request, block_ids)

    # In each model worker's process.

    def connect(self, endpoint: bytes) -> None:
        """Starts the handshake in the connector's own thread."""
        self.connector_worker._ensure_handshake(*msgspec.msgpack.decode(endpoint))

    @hook
    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        worker, began = self.connector_worker, time.monotonic()
        # A read that must wait for a handshake is not timed, as it says nothing about the link's speed.
        reads = [
            name
            for name, read in self._connector_metadata.reqs_to_recv.items()
            if read.awaiting_kvs and read.remote.engine_id in worker._remote_agents
        ]
        super().start_load_kv(forward_context, **kwargs)
        self._clock.posted(reads, began)

    @hook
    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = super().get_transfer_results(finished_req_ids)
        self._clock.polled(results.finished_recving, results.failed_recving)
        return results

    @hook
    def build_connector_worker_meta(self) -> ReadTimes | None:
        return self._clock.take()
