"""vLLM's NIXL connector, taught to continue token logs and to free blocks when told."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import msgspec
from vllm.distributed import nixl_utils
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector import NixlPullConnector
from vllm.platforms import current_platform
from vllm.v1.request import Request

from baton.common.network import listen
from baton.engine.jobs.choices import shareable_tokens
from baton.engine.kv.cache_layout import keeps_every_token
from baton.engine.kv.read_clock import ReadClock, ReadTimes
from baton.engine.platform.hooks import hook

_PROGRESS_DELAY_MICROSECONDS = 100_000

# A reader's release may overtake its NIXL notice, which vLLM then takes for a read of expired blocks.
logging.getLogger("vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_worker").addFilter(
    lambda record: not str(record.msg).startswith("Potentially invalid KV blocks")
)


class NixlConnector(NixlPullConnector):
    """Keeps its parent's public name, as vLLM configures itself by it."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        has_cpu_agent = role == KVConnectorRole.WORKER and current_platform.is_cpu()
        with _quiet_agent() if has_cpu_agent else contextlib.nullcontext():
            super().__init__(vllm_config, role, kv_cache_config)
        self._released: set[str] = set()
        self._clock = ReadClock()
        self.before_attention: Callable[[str], None] | None = None  # in a round of a split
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

    def handle(self, name: str, block_ids: list[int], tokens: int) -> dict[str, Any]:
        """For blocks that no request holds, in the form that the parent gives a finished prefill."""
        side, parallel = self.connector_scheduler, self._vllm_config.parallel_config
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": side.get_exchange_clipped_blocks((block_ids,)),
            "remote_engine_id": self.engine_id,
            "remote_request_id": name,
            "remote_host": side.side_channel_host,
            "remote_port": side.side_channel_port,
            "tp_size": side.transfer_tp_size,
            "dcp_size": parallel.decode_context_parallel_size,
            "pp_size": parallel.pipeline_parallel_size,
            "remote_num_tokens": tokens,
            "remote_blocks_expiry_time": None,
            "transfer_mode": side._TRANSFER_MODE,
        }

    def release(self, request_id: str) -> None:
        self._released.add(request_id)

    @hook
    def on_new_request(self, request: Request) -> None:
        """The parent starts lease heartbeats and may shorten the prompt. Baton has leases, and needs it whole."""

    @hook
    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int, bool]:
        state, params = request.baton, request.kv_transfer_params or {}
        if params.get("do_remote_prefill"):
            # What the handle covers, which may be more than the prompt.
            state.transferred_tokens = max(0, params["remote_num_tokens"] - num_computed_tokens)
            return state.transferred_tokens, state.transferred_tokens > 0
        state.copy_tokens = range(num_computed_tokens, shareable_tokens(request) if self._can_copy else 0)
        return len(state.copy_tokens), False

    @hook
    def build_connector_meta(self, scheduler_output: Any) -> Any:
        metadata = super().build_connector_meta(scheduler_output)
        metadata.released, self._released = self._released, set()
        return metadata

    # In each model worker's process.

    def connect(self, endpoint: bytes) -> None:
        """Starts the handshake in the connector's own thread."""
        self.connector_worker._ensure_handshake(*msgspec.msgpack.decode(endpoint))

    @hook
    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        worker, began = self.connector_worker, time.monotonic()
        # One that has to wait for a handshake says nothing about the link.
        reads = [
            name
            for name, read in self._connector_metadata.reqs_to_recv.items()
            if read.awaiting_kvs and read.remote.engine_id in worker._remote_agents
        ]
        super().start_load_kv(forward_context, **kwargs)
        self._clock.posted(reads, began)
        # A request that has been read is no longer there, so nothing is freed twice.
        for request_id in self._connector_metadata.released & worker._reqs_to_send.keys():
            del worker._reqs_to_send[request_id]
            worker._reqs_to_process.discard(request_id)
            worker.consumer_notification_counts_by_req.pop(request_id, None)
            worker.expected_consumer_notifications_by_req.pop(request_id, None)
            self._released.add(request_id)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """No hook, as a GPU's graphs pass it by. A round in which it was not called counts as broken."""
        if self.before_attention:
            self.before_attention(layer_name)

    @hook
    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = super().get_transfer_results(finished_req_ids)
        results.finished_sending.update(self._released)
        self._released.clear()
        self._clock.polled(results.finished_recving, results.failed_recving)
        return results

    @hook
    def build_connector_worker_meta(self) -> ReadTimes | None:
        return self._clock.take()


@contextlib.contextmanager
def _quiet_agent() -> Iterator[None]:
    """NIXL's progress thread spins a core unless it has a delay, and vLLM pins a CPU worker to the last core.

    A GPU's worker has cores to spare, so there NIXL runs as vLLM ships it.
    """
    bindings = nixl_utils.NixlWrapper.__init__.__globals__["nixlBind"]
    create, cpus = bindings.nixlAgent, os.sched_getaffinity(0)

    def create_with_delay(name: str, config: Any) -> Any:
        config.pthrDelay = _PROGRESS_DELAY_MICROSECONDS
        return create(name, config)

    with patch.object(bindings, "nixlAgent", create_with_delay):
        yield
    os.sched_setaffinity(0, cpus)
