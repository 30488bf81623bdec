"""Fetches a model once, before several processes each try to."""

import functools
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import are_progress_bars_disabled

from baton.common.errors import StartError, one_line
from baton.common.weights import CONFIGS, cached_folder, weight_files

logger = logging.getLogger(__name__)

_PARALLEL_FILES = 8
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_WEIGHTS = (("*.safetensors", "consolidated*"), ("*.safetensors", ""), ("*.bin", ""))  # wanted and not, in turn


def fetch_model(model: str, revision: str | None, token: str | None = None, cache: str | None = None) -> int:
    """Returns the size of its weights. The hub client draws the progress bars."""
    folder = Path(model)
    if not folder.is_dir():
        folder = _download(model, revision, token, cache)
    if not any((folder / name).exists() for name in CONFIGS):
        raise StartError(f"{model!r} is not a model: it has no config.json")
    return sum(file.stat().st_size for file in weight_files(folder))


def _download(model: str, revision: str | None, token: str | None, cache: str | None) -> Path:
    huggingface_hub.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    try:
        if (folder := cached_folder(model, revision, cache)) and weight_files(folder):
            return folder
        if are_progress_bars_disabled():
            logger.info("Downloading %s", model)
        # Not `snapshot_download`, which lists the files by commit: some mirrors list only branches.
        hub = huggingface_hub.HfApi(token=token)
        names = hub.list_repo_files(model, revision=revision)
        commit = hub.resolve_revision(model, revision=revision, cache_dir=cache)
        fetch = functools.partial(hub.hf_hub_download, model, revision=commit, cache_dir=cache)
        for wanted, unwanted in _WEIGHTS:
            chosen = filter_repo_objects(
                names, allow_patterns=[*_SMALL_FILES, wanted], ignore_patterns=["*/*", unwanted]
            )
            with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
                paths = [Path(str(path)) for path in pool.map(fetch, chosen)]
            if paths and weight_files(paths[0].parent):
                return paths[0].parent
    except errors.GatedRepoError:
        raise StartError(f"the model {model!r} is gated: accept its terms on Hugging Face, and set HF_TOKEN") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise StartError(f"no folder or Hugging Face model is named {model!r}; a private one needs HF_TOKEN") from None
    except Exception as error:  # the client lets through those of whichever HTTP library it uses
        raise StartError(f"cannot download the model {model!r}: {one_line(error)[:200]}") from None
    raise StartError(f"the model {model!r} has no weights, or they could not be downloaded")
