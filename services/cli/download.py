"""Looks at a model, and fetches it once, before several processes each try to."""

import contextlib
import functools
import logging
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, tqdm

from baton.cli.checkpoint import Checkpoint, read_config
from baton.cli.models import Model
from baton.common.errors import StartError, one_line
from baton.common.weights import CONFIGS, cached_folder, weight_files

logger = logging.getLogger(__name__)

_PARALLEL_FILES = 8
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_WEIGHTS = (
    ("*.safetensors", "consolidated*"),
    ("*.safetensors", ""),
    ("*.bin", ""),
)  # (include, exclude), tried in turn


def inspect_model(wanted: Model) -> Checkpoint:
    """Adds nothing to the cache, and asks the hub only about a model that is not there."""
    model, (revision, token, cache) = wanted.name, wanted.hub_options
    with _naming_failures(model):
        if folder := _local_folder(model, revision, cache):
            return Checkpoint(read_config(folder), _weight_bytes(model, folder), is_downloaded=True)
        hub = huggingface_hub.HfApi(token=token)
        names = hub.list_repo_files(model, revision=revision)
        if not set(CONFIGS) & set(names):
            raise _no_config(model)
        weights = next(filter(None, (_chosen(names, [kind], unwanted) for kind, unwanted in _WEIGHTS)), None)
        if not weights:
            raise StartError(f"the model {model!r} has no weights")

        def size(name: str) -> int:
            return hub.get_hf_file_metadata(url=huggingface_hub.hf_hub_url(model, name, revision=revision)).size or 0

        with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(_PARALLEL_FILES) as pool:
            if CONFIGS[0] in names:
                hub.hf_hub_download(model, CONFIGS[0], revision=revision, local_dir=scratch, tqdm_class=_NoBar)
            return Checkpoint(read_config(Path(scratch)), sum(pool.map(size, weights)), is_downloaded=False)


def check_weights(wanted: Model) -> None:
    """Finds weights on this machine that are missing or cut short, as they are while they are being saved."""
    from safetensors import SafetensorError, safe_open

    revision, _, cache = wanted.hub_options
    with _naming_failures(wanted.name):
        folder = _local_folder(wanted.name, revision, cache)
        files = weight_files(folder) if folder else []
    if folder and not files and not wanted.option("--load-format"):
        raise StartError(f"the model {wanted.name!r} has no weights, or lacks some of their files")
    for file in (each for each in files if each.suffix == ".safetensors"):
        try:
            safe_open(file, "numpy")
        except (SafetensorError, OSError) as error:
            raise StartError(f"cannot read {file}: {one_line(error)}") from None


def fetch_model(model: str, revision: str | None, token: str | None = None, cache: str | None = None) -> int:
    """Returns the size of its weights. The hub client draws the progress bars."""
    with _naming_failures(model):
        return _weight_bytes(model, _local_folder(model, revision, cache) or _download(model, revision, token, cache))


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]


def _local_folder(model: str, revision: str | None, cache: str | None) -> Path | None:
    if Path(model).is_dir():
        return Path(model)
    folder = cached_folder(model, revision, cache)
    return folder if folder and weight_files(folder) else None


def _weight_bytes(model: str, folder: Path) -> int:
    if not any((folder / name).exists() for name in CONFIGS):
        raise _no_config(model)
    return sum(file.stat().st_size for file in weight_files(folder))


def _no_config(model: str) -> StartError:
    return StartError(f"{model!r} is not a model: it has no config.json")


def _chosen(names: list[str], wanted: list[str], unwanted: str) -> list[str]:
    return list(filter_repo_objects(names, allow_patterns=wanted, ignore_patterns=["*/*", unwanted]))


def _download(model: str, revision: str | None, token: str | None, cache: str | None) -> Path:
    if are_progress_bars_disabled():
        logger.info("Downloading %s", model)
    # Not `snapshot_download`, which lists the files by commit: some mirrors list only branches.
    hub = huggingface_hub.HfApi(token=token)
    names = hub.list_repo_files(model, revision=revision)
    commit = hub.resolve_revision(model, revision=revision, cache_dir=cache)
    fetch = functools.partial(hub.hf_hub_download, model, revision=commit, cache_dir=cache)
    for wanted, unwanted in _WEIGHTS:
        with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
            paths = [Path(str(path)) for path in pool.map(fetch, _chosen(names, [*_SMALL_FILES, wanted], unwanted))]
        if paths and weight_files(paths[0].parent):
            return paths[0].parent
    raise StartError(f"the model {model!r} has no weights, or they could not be downloaded")


@contextlib.contextmanager
def _naming_failures(model: str) -> Iterator[None]:
    huggingface_hub.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    try:
        yield
    except StartError:
        raise
    except errors.GatedRepoError:
        raise StartError(f"the model {model!r} is gated: accept its terms on Hugging Face, and set HF_TOKEN") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise StartError(f"no folder or Hugging Face model is named {model!r}; a private one needs HF_TOKEN") from None
    except Exception as error:  # the hub client passes on the errors of whichever HTTP library it uses
        verb = "read" if Path(model).is_dir() else "download"
        raise StartError(f"cannot {verb} the model {model!r}: {one_line(error)[:200]}") from None
