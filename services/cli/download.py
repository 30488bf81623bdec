"""Fetches a model once, before several processes each try to."""

import logging
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import are_progress_bars_disabled

from baton.common.errors import StartError, one_line
from baton.common.weights import CONFIGS, cached_folder, weight_files

logger = logging.getLogger(__name__)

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
        for wanted, unwanted in _WEIGHTS:
            folder = Path(
                huggingface_hub.snapshot_download(
                    model,
                    revision=revision,
                    token=token,
                    cache_dir=cache,
                    allow_patterns=[*_SMALL_FILES, wanted],
                    ignore_patterns=["*/*", unwanted],
                )
            )
            if weight_files(folder):
                return folder
    except errors.GatedRepoError:
        raise StartError(f"the model {model!r} is gated: accept its terms on Hugging Face, and set HF_TOKEN") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise StartError(f"no folder or Hugging Face model is named {model!r}; a private one needs HF_TOKEN") from None
    except Exception as error:  # the client lets through those of whichever HTTP library it uses
        raise StartError(f"cannot download the model {model!r}: {one_line(error)[:200]}") from None
    raise StartError(f"the model {model!r} has no weights, or they could not be downloaded")
