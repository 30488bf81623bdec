"""vLLM's offloading connector for RAM and disk, with a deadline after which the tokens are computed instead."""

from collections.abc import Iterable
from concurrent import futures
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import offloading_connector
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash
from vllm.v1.kv_offload.base import TierFilter, get_offload_block_hash, get_offload_group_idx
from vllm.v1.request import Request

from baton.engine.kv.cache_events import BlockSet
from baton.engine.kv.fetches import has_unread_handle
from baton.engine.kv.tiers.disk import AdapterRevision, DiskTier
from baton.engine.platform.hooks import hook
from baton.v1.types_pb2 import CacheEvents, TierUse

# A local disk answers within this, and the request need not wait for another step.
_QUICK_FIND_SECONDS = 0.002


class OffloadingConnector(offloading_connector.OffloadingConnector):
    """Keeps its parent's name, as vLLM finds its metrics by it. All that is here runs in the scheduler's process."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        vllm_config.kv_transfer_config.kv_connector_extra_config["window"] = vllm_config.model_config.max_model_len
        super().__init__(vllm_config, role, kv_cache_config)
        if self.connector_scheduler is None:
            return
        manager, groups = self.scheduler.manager, self.scheduler.config.kv_group_configs
        self._ram = manager.primary_tier
        self._disk: DiskTier | None = next(iter(manager.secondary_tiers), None)
        self._blocks = BlockSet(group.group_idx for group in groups)
        # Files pass through RAM, where a longer restore would evict its own start.
        longest = max(group.tokens_per_block for group in groups)
        rows_of_longest = sum(longest // group.tokens_per_block for group in groups)
        self._rows, self._row_bytes = self._ram.get_kv_memoryview().shape
        self._longest_restore: int = self._rows // (2 if self._disk else 1) // rows_of_longest * longest
        self._rows_per_token = rows_of_longest / longest
        self._is_open = False
        self._finding: dict[str, futures.Future[None]] = {}
        self._loaded_tokens, self._load_seconds = 0, 0.0

    def open(self, model: bytes) -> None:
        """Starts to store and restore. This comes after calibration, whose blocks are of no use."""
        self._is_open = True
        if self._disk:
            self._disk.open(model)

    def look_up(self, request: Request, cached_tokens: int) -> int | None:
        """Returns how many tokens can be restored, or None while files are being found or read."""
        finding = self._finding.get(request.request_id)
        if finding and not finding.done() and self._max_loadable_tokens(request, cached_tokens):
            return None
        tokens: int | None = super().get_num_new_matched_tokens(request, cached_tokens)[0]
        return tokens

    def skip_slow_disk(self, request: Request, tokens: int, most_seconds: float) -> None:
        """Keeps the request to the RAM tier, if reading that many tokens from the disk would take too long."""
        if self._disk and tokens * self._rows_per_token * self._disk.block_seconds > most_seconds:
            self.scheduler._req_status[request.request_id].req_context.load_tier_filter = TierFilter()

    def take_restores(self) -> tuple[int, float] | None:
        """The tokens that have been restored since the last call, and the seconds that reads and copies took."""
        if not (self._loaded_tokens and self._load_seconds):
            return None
        while self._disk and self._disk.read_seconds:
            self._load_seconds += self._disk.read_seconds.popleft()
        taken, self._loaded_tokens, self._load_seconds = (self._loaded_tokens, self._load_seconds), 0, 0.0
        return taken

    def take_changes(self) -> CacheEvents | None:
        changes = [(key, -1 if event.removed else 1) for event in self._ram.take_events() for key in event.keys]
        for key, change in (*changes, *(self._disk.folder.take_changes() if self._disk else ())):
            block = maybe_convert_block_hash(get_offload_block_hash(key))
            self._blocks.change(get_offload_group_idx(key), [block], change)
        return self._blocks.take()

    def use(self) -> list[TierUse]:
        used_rows = self._rows - self._ram._get_num_free_chunks()
        tiers = [TierUse(name="ram", used_bytes=used_rows * self._row_bytes, total_bytes=self._rows * self._row_bytes)]
        if self._disk:
            folder = self._disk.folder
            tiers.append(TierUse(name="disk", used_bytes=folder.used_bytes, total_bytes=folder.most_bytes))
        return tiers

    def _serves(self, request: Request) -> bool:
        """Flex work would evict the prefixes of others, also by a restore, which passes through RAM."""
        return self._is_open and not request.baton.is_flex

    @hook
    def on_new_request(self, request: Request) -> None:
        super().on_new_request(request)
        status = self.scheduler._req_status[request.request_id]
        status.req_context.set_state(AdapterRevision(request.baton.adapter_revision))
        # The parent stores all of a request's new blocks or none, and tries again at every step.
        status.max_offload_tokens = self._longest_restore if self._serves(request) else 0
        if self._serves(request) and self._disk:
            status.update_offload_keys()
            if keys := [key for group in status.group_states for key in group.offload_keys]:
                self._ram.touch(keys, status.req_context)  # so that reading its files does not evict its blocks in RAM
                found = self._finding[request.request_id] = self._disk.find(keys)
                futures.wait([found], _QUICK_FIND_SECONDS)

    @hook
    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self.look_up(request, num_computed_tokens)
        return tokens, bool(tokens)

    @hook
    def _max_loadable_tokens(self, request: Request, num_computed_tokens: int) -> int:
        state = request.baton
        has_other_source = state.shares_from or has_unread_handle(request)
        if has_other_source or not self._serves(request) or state.has_given_up_restore:
            return 0
        most: int | None = super()._max_loadable_tokens(request, num_computed_tokens)
        return self._longest_restore if most is None else min(most, self._longest_restore)

    @hook
    def update_state_after_alloc(self, request: Request, blocks: Any, num_external_tokens: int) -> None:
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        self._loaded_tokens += num_external_tokens
        state = request.baton
        state.restore_deadline = None
        if state.started_at is None:
            state.restored_tokens = num_external_tokens
        # The parent finishes a store before its blocks are written again, but does not know that NIXL writes too.
        fresh = (block for group in blocks.blocks for block in group if block.block_hash is None and not block.is_null)
        self.scheduler._current_batch_allocated_block_ids.update(block.block_id for block in fresh)

    @hook
    def update_connector_output(self, connector_output: Any) -> None:
        super().update_connector_output(connector_output)
        if meta := connector_output.kv_connector_worker_meta:
            self._load_seconds += meta.transfer_stats.load.time / self.scheduler.config.num_workers

    @hook
    def build_connector_meta(self, scheduler_output: Any) -> Any:
        for request_id in scheduler_output.finished_req_ids:
            self._finding.pop(request_id, None)
        return super().build_connector_meta(scheduler_output)

    @hook
    def take_events(self) -> Iterable[Any]:
        """A tier's events must not be reported as those of the engine's own cache. `take_changes` returns them."""
        return ()
