"""What the simulated workers can do."""

from dataclasses import dataclass

from baton.scheduling.cache_shape import CacheShape
from baton.scheduling.cost import CostModel
from baton.scheduling.deadlines import GapTargets
from baton.scheduling.views import WorkerView


@dataclass(frozen=True, slots=True)
class WorkerProfile:
    cost: CostModel
    gap_target: float
    block_size: int
    kv_total_tokens: int
    max_streams: int
    kv_bytes_per_token: int = 0  # 0 if unknown
    noise: float = 0.0  # by how much a step's time differs from `cost`, as a share of it
    group_size: int = 1  # the workers that run every step together
    pace: float | None = None  # None if it is the gap target


@dataclass(frozen=True, slots=True)
class Profile:
    source: str
    context: WorkerProfile
    generation: WorkerProfile
    # Whether steps go on during a transfer, as with RDMA. Otherwise the reader copies the blocks between two steps.
    overlaps_transfers: bool = False
    ram_tokens: int = 0  # the size of each worker's RAM tier
    disk_tokens: int = 0  # the size of the disk tier that all workers share

    def fleet(self, context: int, generation: int, block_size: int | None = None) -> list[WorkerView]:
        """Idle workers. `block_size` replaces theirs, for requests that are hashed by another."""
        roles = ((self.context, 0, context), (self.generation, context, generation))
        # Each worker, with the first slot of its group.
        ranks = [(each, start + rank - rank % each.group_size) for each, start, count in roles for rank in range(count)]
        return [
            WorkerView(
                slot=slot,
                is_context=slot < context,
                cost=worker.cost,
                gap_target=worker.gap_target,
                cache=CacheShape(block_size or worker.block_size),
                kv_total_tokens=worker.kv_total_tokens,
                max_streams=worker.max_streams,
                noise=worker.noise,
                lock_step_id=str(first) if worker.group_size > 1 else "",
                pace=worker.pace,
            )
            for slot, (worker, first) in enumerate(ranks)
        ]


def h100_estimate() -> Profile:
    """An 8B model of Llama 3's shape, in bf16 on one H100 SXM. From data-sheet numbers and assumed efficiencies."""
    parameters, layers, width, kv_width = 8.03e9, 32, 4096, 1024
    weight_bytes, token_bytes = 2 * parameters, 2 * 2 * layers * kv_width
    flops, memory_bytes_per_second, link_bytes_per_second = 0.5 * 989e12, 0.7 * 3.35e12, 0.8 * 400e9 / 8
    cost = CostModel(
        step=weight_bytes / memory_bytes_per_second,
        prefill_token=2 * parameters / flops,
        prefill_attention=4 * layers * width / flops,
        decode_stream=2 * parameters / flops,
        decode_context_token=token_bytes / memory_bytes_per_second,
        transfer_token=token_bytes / link_bytes_per_second,
        restore_token=token_bytes / 5e9,  # an NVMe disk
    )
    kv_tokens = int((0.9 * 80e9 - weight_bytes) / token_bytes)
    pace, gap_target = GapTargets.of(cost, None)
    worker = WorkerProfile(cost, gap_target, 16, kv_tokens, max_streams=256, kv_bytes_per_token=token_bytes, pace=pace)
    return Profile(
        "an estimate, not a measurement: an 8B model in bf16 on one H100", worker, worker, overlaps_transfers=True
    )
