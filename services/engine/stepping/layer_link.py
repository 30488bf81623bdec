"""Notices between the engines that share a prefill, and reads of single layers, over the connector's NIXL agent."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

_PREFIX = b"\0split"
_MOST_SPLITS = 64  # a notice may come before its job, or after it


class Notice(NamedTuple):
    split: str
    rank: int
    round: int
    kind: str
    layers: int = 0
    blocks: Sequence[int] = ()


Heard = dict[tuple[int, int, str], Notice]  # by rank, round and kind


class LayerLink:
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._agent = worker.nixl_wrapper
        self._heard: dict[str, Heard] = {}
        self._for_vllm: dict[str, list[bytes]] = {}
        self._take_notices, self._agent.get_new_notifs = self._agent.get_new_notifs, self._notices_for_vllm
        self._regions = {name: index for index, name in enumerate(worker.region_names)}

    @staticmethod
    def fits(worker: Any) -> bool:
        """Whether each layer is one region, and has its new KV in the cache before it attends."""
        has_regions = sorted(worker.region_names) == sorted(worker.device_kv_caches)
        is_plain = worker._physical_blocks_per_logical_kv_block == 1 and not worker.use_host_buffer
        return (
            has_regions and is_plain and not any(each.forward_includes_kv_cache_update for each in worker.attn_backends)
        )

    def connect(self, endpoint: bytes) -> str | None:
        """The engine's id, once the handshake is done."""
        fields = msgspec.msgpack.decode(endpoint)
        return str(fields[0]) if self._worker._ensure_handshake(*fields) is None else None

    def heard(self, split: str) -> Heard:
        self._poll()
        return self._heard.get(split, {})

    def tell(self, engine: str, notice: Notice) -> None:
        with contextlib.suppress(Exception):  # the silence of an engine that has gone ends the split
            self._agent.send_notif(self._worker._remote_agents[engine][0, 0], _PREFIX + msgspec.msgpack.encode(notice))

    def read(self, engine: str, layers: Sequence[str], theirs: Sequence[int], ours: Sequence[int]) -> Any:
        """Begins to copy these layers of the blocks."""
        worker, regions = self._worker, [self._regions[name] for name in layers]

        def descriptors(owner: str, blocks: Sequence[int]) -> Any:
            offsets = np.cumsum([0, *worker.dst_region_num_blocks[owner]])[regions]
            return np.add.outer(offsets, blocks).ravel().astype(np.int32)

        local, remote = (
            worker.src_xfer_handles_by_block_size[worker.block_size],
            worker.dst_xfer_side_handles[engine][0],
        )
        handle = self._agent.make_prepped_xfer(
            "READ", local, descriptors(worker.engine_id, ours), remote, descriptors(engine, theirs)
        )
        self._agent.transfer(handle)
        return handle

    def outcome(self, handle: Any) -> bool | None:
        """None while the read may still write. After that the handle is gone."""
        state = "ERR"
        with contextlib.suppress(Exception):
            if (state := self._agent.check_xfer_state(handle)) == "PROC":
                return None
        with contextlib.suppress(Exception):
            self._agent.release_xfer_handle(handle)
        return state == "DONE"

    def _notices_for_vllm(self) -> dict[str, list[bytes]]:
        self._poll()
        notices, self._for_vllm = self._for_vllm, {}
        return notices

    def _poll(self) -> None:
        for sender, messages in self._take_notices().items():
            for message in messages:
                if not message.startswith(_PREFIX):
                    self._for_vllm.setdefault(sender, []).append(message)
                    continue
                notice = msgspec.msgpack.decode(message.removeprefix(_PREFIX), type=Notice)
                self._heard.setdefault(notice.split, {})[notice.rank, notice.round, notice.kind] = notice
                if len(self._heard) > _MOST_SPLITS:
                    del self._heard[next(iter(self._heard))]
