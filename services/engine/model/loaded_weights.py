"""Names the weights that one rank loads, by the files that vLLM's loaders choose."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from blake3 import blake3
from vllm.model_executor.model_loader import (
    DefaultModelLoader,
    RunaiModelStreamerLoader,
    ShardedStateLoader,
    get_model_loader,
)
from vllm.model_executor.model_loader.weight_checksum import _tensors

from baton.common.file_digests import Snapshot, digest_of

# The files, from what each loader's `_prepare_weights` returns.
_FILES_OF: dict[Any, Callable[[Any], Iterable[Any]]] = {
    DefaultModelLoader: lambda prepared: prepared[1],
    RunaiModelStreamerLoader: lambda files: files,
    ShardedStateLoader: lambda folder: Path(folder).glob("*.safetensors"),
}


@dataclass
class LoadedWeights:
    """A digest for each set of files."""

    own_files: list[str] = field(default_factory=list)  # in the model's own folder or repository
    all_files: list[str] = field(default_factory=list)  # also a speculator's, and those of a model's further parts
    tensors: str = ""  # of those in memory, where files do not tell what they are


@contextlib.contextmanager
def naming_weights(config: Any, models: Callable[[], Iterable[Any]]) -> Iterator[LoadedWeights]:
    """Around a load, after which `models` gives what it made, and the result is filled in."""
    weights, snapshots = LoadedWeights(), []
    are_local = True

    def noting_files(loader: Any) -> Callable[..., Any]:
        prepare = loader._prepare_weights

        def prepare_and_note(self: Any, model_name_or_path: str, *arguments: Any, **options: Any) -> Any:
            nonlocal are_local
            prepared = prepare(self, model_name_or_path, *arguments, **options)
            files = list(_FILES_OF[loader](prepared))
            are_local &= bool(files) and all(map(os.path.isfile, files))
            snapshots.append(snapshot := Snapshot(map(Path, files)))
            weights.all_files.append(digest := digest_of(snapshot.digests))
            if model_name_or_path == config.model_config.model:
                weights.own_files.append(digest)
            return prepared

        return prepare_and_note

    def load_shards(self: Any, model: Any, model_config: Any) -> None:
        """This loader finds its files without `_prepare_weights`."""
        self._prepare_weights(model_config.model_weights or model_config.model, model_config.revision)
        load(self, model, model_config)

    load = ShardedStateLoader.load_weights
    with contextlib.ExitStack() as patches:
        patches.enter_context(patch.object(ShardedStateLoader, "load_weights", load_shards))
        for loader in _FILES_OF:
            patches.enter_context(patch.object(loader, "_prepare_weights", noting_files(loader)))
        yield weights
    for snapshot in snapshots:
        snapshot.require_unchanged()
    loads = config.load_config, config.speculative_config and config.speculative_config.draft_load_config
    if not (snapshots and are_local and all(map(_reads_its_files, filter(None, loads)))):
        weights.tensors = _digest_of_tensors(models())


def _reads_its_files(load: Any) -> bool:
    """`npcache` reads copies that it made at some earlier start."""
    return type(get_model_loader(load)) in _FILES_OF and load.load_format != "npcache"


def _digest_of_tensors(models: Iterable[Any]) -> str:
    digest = blake3(max_threads=blake3.AUTO)
    for model in models:
        for whole in model.state_dict(keep_vars=True).items():
            for name, tensor in _tensors(*whole):
                digest.update(name.encode())
                digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
