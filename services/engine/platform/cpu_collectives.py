"""The two collectives that vLLM's data parallelism needs and its CPU back end lacks."""

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


def all_gatherv(
    self: CpuCommunicator, input_: torch.Tensor | list[torch.Tensor], dim: int = 0, sizes: list[int] | None = None
) -> torch.Tensor | list[torch.Tensor]:
    """Joins the ranks' rows. All the tensors travel as one, since a call costs far more than their bytes."""
    assert dim == 0
    tensors = input_ if isinstance(input_, list) else [input_]
    rows = len(tensors[0])
    sizes = sizes or [rows] * self.world_size
    parts = [each.reshape(rows, -1).contiguous().view(torch.uint8) for each in tensors]
    own = torch.cat(parts, dim=1)
    joined = _exchange(self, own.repeat(self.world_size, 1), [rows] * self.world_size, sizes)
    outputs = [
        part.clone(memory_format=torch.contiguous_format).view(each.dtype).reshape(-1, *each.shape[1:])
        for part, each in zip(joined.split([part.shape[1] for part in parts], dim=1), tensors, strict=True)
    ]
    return outputs if isinstance(input_, list) else outputs[0]


def reduce_scatterv(
    self: CpuCommunicator, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
) -> torch.Tensor:
    """Sums the ranks' tensors, and gives each rank its own rows."""
    assert dim == 0
    sizes = sizes or [len(input_) // self.world_size] * self.world_size
    rows = sizes[self.rank_in_group]
    parts = _exchange(self, input_.contiguous(), sizes, [rows] * self.world_size)
    return parts.unflatten(0, (self.world_size, rows)).sum(0)


def _exchange(group: CpuCommunicator, tensor: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
    """`sent` and `received` are the rows that go to each rank, and that come from it."""
    output = tensor.new_empty(sum(received), *tensor.shape[1:])
    dist.all_to_all_single(output, tensor, received, sent, group=group.device_group)
    return output
