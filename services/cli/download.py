"""Fetches a model once, before several processes each try to."""

import logging
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import are_progress_bars_disabled

from baton.common.errors import StartError, one_line

logger = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]


def fetch_model(model: str, revision: str | None) -> int:
    """Returns the size of its weights. The hub client draws the progress bars."""
    folder = Path(model)
    if not folder.is_dir():
        folder = _download(model, revision)
    if not any((folder / name).exists() for name in ("config.json", "params.json")):
        raise StartError(f"{model!r} is not a model: it has no config.json")
    return _weights(folder, "safetensors") or _weights(folder, "bin")


def _weights(folder: Path, suffix: str) -> int:
    return sum(file.stat().st_size for file in folder.glob(f"*.{suffix}"))


def _download(model: str, revision: str | None) -> Path:
    huggingface_hub.logging.set_verbosity_error()  # type: ignore[no-untyped-call]

    def snapshot(*patterns: str, offline: bool = False) -> Path:
        return Path(
            huggingface_hub.snapshot_download(
                model, revision=revision, allow_patterns=list(patterns), ignore_patterns="*/*", local_files_only=offline
            )
        )

    try:
        try:
            if _weights(cached := snapshot(*_SMALL_FILES, "*.safetensors", offline=True), "safetensors"):
                return cached
        except errors.LocalEntryNotFoundError:
            pass
        if are_progress_bars_disabled():
            logger.info("Downloading %s", model)
        folder = snapshot(*_SMALL_FILES, "*.safetensors")
        return folder if _weights(folder, "safetensors") else snapshot("*.bin")
    except errors.GatedRepoError:
        raise StartError(f"the model {model!r} is gated: accept its terms on Hugging Face, and set HF_TOKEN") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise StartError(f"no folder or Hugging Face model is named {model!r}; a private one needs HF_TOKEN") from None
    except (OSError, errors.HfHubHTTPError) as error:
        raise StartError(f"cannot download the model {model!r}: {one_line(error)[:200]}") from None
