"""Names the weights that one rank loads, by the files that vLLM's loaders choose."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from blake3 import blake3
from vllm.model_executor import model_loader
from vllm.model_executor.model_loader import DefaultModelLoader, RunaiModelStreamerLoader, ShardedStateLoader
from vllm.model_executor.model_loader.weight_checksum import _tensors

from baton.common.file_digests import Snapshot, digest_of
from baton.vllm_forms.patching import override


@dataclass
class LoadedWeights:
    """A digest for each set of files."""

    own_files: list[str] = field(default_factory=list)  # in the model's own folder or repository
    all_files: list[str] = field(default_factory=list)  # also a speculator's, and those of a model's further parts
    tensors: str = ""  # a digest of the loaded tensors, if the files do not identify them


class _Source(NamedTuple):
    model: str  # a folder or a repository
    files: Snapshot
    is_local: bool


# vLLM makes the loaders itself, so they have no other place for what they find.
_sources: list[_Source] = []


def _note(model: str, files: Iterable[str | Path]) -> None:
    paths = list(map(Path, files))
    _sources.append(_Source(model, Snapshot(paths), bool(paths) and all(map(Path.is_file, paths))))


class _DefaultLoader(DefaultModelLoader):
    @override(DefaultModelLoader)
    def _prepare_weights(self, model_name_or_path: str, *arguments: Any, **options: Any) -> Any:
        prepared = super()._prepare_weights(model_name_or_path, *arguments, **options)
        _note(model_name_or_path, prepared[1])
        return prepared


class _RunaiLoader(RunaiModelStreamerLoader):
    @override(RunaiModelStreamerLoader)
    def _prepare_weights(self, model_name_or_path: str, revision: str | None) -> Any:
        files = super()._prepare_weights(model_name_or_path, revision)
        _note(model_name_or_path, files)
        return files


class _ShardLoader(ShardedStateLoader):
    @override(ShardedStateLoader)
    def load_weights(self, model: Any, model_config: Any) -> None:
        folder = model_config.model_weights or model_config.model
        _note(folder, Path(folder).glob("*.safetensors"))
        super().load_weights(model, model_config)


_LOADERS = {loader.__base__: loader for loader in (_DefaultLoader, _RunaiLoader, _ShardLoader)}


@contextlib.contextmanager
def naming_weights(config: Any, models: Callable[[], Iterable[Any]]) -> Iterator[LoadedWeights]:
    """Wrap the load in this. The result is filled in afterwards, when `models` returns the loaded models."""
    for load_format, loader in model_loader._LOAD_FORMAT_TO_MODEL_LOADER.items():
        if loader in _LOADERS:
            model_loader.register_model_loader(load_format)(_LOADERS[loader])
    _sources.clear()
    yield (weights := LoadedWeights())
    for source in _sources:
        source.files.require_unchanged()
        weights.all_files.append(digest := digest_of(source.files.digests))
        if source.model == config.model_config.model:
            weights.own_files.append(digest)
    loads = config.load_config, config.speculative_config and config.speculative_config.draft_load_config
    are_local = _sources and all(source.is_local for source in _sources)
    if not (are_local and all(map(_reads_its_files, filter(None, loads)))):
        weights.tensors = _digest_of_tensors(models())


def _reads_its_files(load: Any) -> bool:
    """`npcache` reads copies that it made at some earlier start."""
    return type(model_loader.get_model_loader(load)) in _LOADERS.values() and load.load_format != "npcache"


def _digest_of_tensors(models: Iterable[Any]) -> str:
    digest = blake3(max_threads=blake3.AUTO)
    for model in models:
        for whole in model.state_dict(keep_vars=True).items():
            for name, tensor in _tensors(*whole):
                digest.update(name.encode())
                digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
