"""Makes one LoRA adapter out of several, each with a scale, on a thread beside the steps."""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.lora.utils import get_adapter_absolute_path
from vllm.platforms import current_platform

from baton.common.errors import one_line
from baton.common.file_digests import unchanged
from baton.common.weights import adapter_files
from baton.v1 import types_pb2 as pb
from baton.vllm_forms.params import lora_request


class CannotMix(Exception):
    """The mix itself is invalid, so another worker would fail too."""


class _Mix(NamedTuple):
    weights: LoRAModel
    digests: str  # one for each part's files, separated by spaces


class Mixer:
    """Loads every adapter for vLLM: a mix from memory, and any other with `read`, which is vLLM's own reader."""

    def __init__(self, read: Callable[[Any], LoRAModel], max_rank: int, device: Any) -> None:
        self._read_mapped = read
        self._max_rank = max_rank
        # On a GPU the weights are pinned, which would otherwise open the first device.
        self._thread = ThreadPoolExecutor(1, "mix-adapters", current_platform.set_device, (device,))
        self._mixes: dict[int, Future[_Mix]] = {}

    def begin(self, mix: pb.Adapter) -> None:
        self._mixes[mix.engine_id] = self._thread.submit(self._build, mix)

    def outcome(self, engine_id: int) -> tuple[int, str] | None:
        """Returns None until the mix is built. Then it returns (0, digests), or a failure's code and message."""
        built = self._mixes[engine_id]
        if not built.done():
            return None
        if error := built.exception():
            return pb.FAILURE_CODE_INVALID if isinstance(error, CannotMix) else pb.FAILURE_CODE_REFUSED, one_line(error)
        return pb.FAILURE_CODE_UNSPECIFIED, built.result().digests

    def drop(self, engine_id: int) -> None:
        self._mixes.pop(engine_id).cancel()

    def load(self, lora_request: Any) -> LoRAModel:
        if lora_request.lora_int_id not in self._mixes:
            return self._read(lora_request)
        mix = self._mixes[lora_request.lora_int_id].result().weights
        layers = {name: copy.copy(layer) for name, layer in mix.loras.items()}  # vLLM packs them in place
        return LoRAModel(mix.id, mix.rank, layers)

    def _read(self, request: Any) -> LoRAModel:
        """Copies the tensors. On a CPU they would stay mapped from the file, and change with it."""
        return copy.deepcopy(self._read_mapped(request))

    def _build(self, mix: pb.Adapter) -> _Mix:
        parts, digests = [], []
        for part in mix.parts:
            request = lora_request(part.adapter)
            request.lora_path = get_adapter_absolute_path(part.adapter.path)
            with unchanged(adapter_files(request.lora_path)) as digest:
                parts.append((self._read(request), part.scale))
            digests.append(digest)
        names = dict.fromkeys(name for adapter, _ in parts for name in adapter.loras)
        if any(adapter.modules_to_save for adapter, _ in parts) or any(".experts" in name for name in names):
            raise CannotMix("adapters that replace whole modules or change experts cannot be mixed or scaled")
        layers = {
            name: _joined(name, [(adapter.loras[name], scale) for adapter, scale in parts if name in adapter.loras])
            for name in names
        }
        if (rank := max(layer.rank for layer in layers.values())) > self._max_rank:
            raise CannotMix(f"the adapters' ranks sum to {rank}, and --max-lora-rank is {self._max_rank}")
        return _Mix(LoRAModel(mix.engine_id, rank, layers), " ".join(digests))


def _joined(name: str, layers: Sequence[tuple[LoRALayerWeights, float]]) -> LoRALayerWeights:
    """The sum of the products B x A is one such product, with the As stacked and the Bs side by side."""
    down = torch.cat([layer.lora_a for layer, _ in layers])
    up = torch.cat([layer.lora_b * (layer.scaling * scale) for layer, scale in layers], dim=1)
    return LoRALayerWeights(name, len(down), len(down), down, up, scaling=1)
