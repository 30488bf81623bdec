"""Identifies all that an engine's KV depends on: the weights that it loaded, their configs and its settings."""

import argparse
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from baton.common.file_digests import Snapshot, digest_of
from baton.common.weights import CONFIGS, cached_folder
from baton.engine.kv.identity_settings import answer_settings, kv_settings, speculator_settings
from baton.engine.model.loaded_weights import LoadedWeights
from baton.v1.types_pb2 import Fingerprint

logger = logging.getLogger(__name__)

# What vLLM may build a model from, beside its weights.
_MODEL_FILES = (*CONFIGS, "*config*.json", "*.py")
_FILES_LEFT_OUT = ("tokenizer_config.json", "generation_config.json")


class KvIdentity:
    """Make it before vLLM reads a config, sets variables of its own or changes the arguments."""

    def __init__(self, arguments: argparse.Namespace, environment: Mapping[str, str]) -> None:
        self._kv_settings, self._answer_settings = kv_settings(arguments, environment), answer_settings(arguments)
        self._model, self._speculator_settings = arguments.model, speculator_settings(arguments)
        draft = arguments.spec_model or (arguments.speculative_config or {}).get("model")
        folders = {"model": arguments.model, "config": arguments.hf_config_path, "draft": draft}
        self._files = {role: Snapshot(_model_files(Path(folder))) for role, folder in folders.items() if folder}
        # A setting may name a file, such as one of scales.
        paths = {name: value for name, value in self._kv_settings.items() if os.path.isfile(value)}
        self._files |= {name: Snapshot([Path(path)]) for name, path in paths.items()}

    def fingerprint(self, config: Any, ranks: Sequence[LoadedWeights]) -> Fingerprint:
        """Returns the fingerprint's fields that are known only once the model has loaded."""
        for snapshot in self._files.values():
            snapshot.require_unchanged()
        files = {role: digests for role, snapshot in self._files.items() if (digests := snapshot.digests)}
        model, speculation = config.model_config, config.speculative_config
        if Path(model.model).is_dir():
            if model.model != self._model:  # vLLM's own copy, such as of a model in object storage
                files["model"] = Snapshot(_model_files(Path(model.model))).digests
            configs = [files.get("model", {}).get(name) for name in CONFIGS]
            revision = digest_of([configs, _of_all_ranks([rank.own_files for rank in ranks])])
        else:
            revision = _commit(model.model, model.revision)
        config_commit = model.hf_config_path and _commit(model.hf_config_path, model._hf_config_revision)
        speculator = None
        if speculation and keeps_kv(speculation):
            draft = speculation.draft_model_config
            speculator = _commit(draft.model, draft.revision), self._speculator_settings
        weights = _of_all_ranks([rank.all_files for rank in ranks]), [rank.tensors for rank in ranks if rank.tensors]
        if self._kv_settings:
            logger.info("KV is shared only with workers that have the same %s", ", ".join(sorted(self._kv_settings)))
        return Fingerprint(
            revision=revision,
            settings=self._answer_settings,
            kv_settings=digest_of([self._kv_settings, files, config_commit, speculator, weights]),
        )


def keeps_kv(speculation: Any) -> bool:
    return bool(speculation.use_eagle() or speculation.uses_draft_model())


def _model_files(folder: Path) -> list[Path]:
    """A model on the hub has no such files here. Its commit identifies them."""
    return [file for pattern in _MODEL_FILES for file in folder.glob(pattern) if file.name not in _FILES_LEFT_OUT]


def _of_all_ranks(digests: list[list[str]]) -> list[str]:
    """The result does not depend on how many ranks read the files."""
    return sorted({digest for rank in digests for digest in rank})


def _commit(repository: str, revision: Any) -> str:
    """A branch's name would stand for other files after a push. vLLM resolves it once, if it can, and keeps to that."""
    if Path(repository).exists() or repository.count("/") > 1:
        return ""
    if commit := getattr(revision, "resolved", None):
        return str(commit)
    folder = cached_folder(repository, revision)
    return folder.name if folder else revision or ""
