"""A model's files: which of them are its weights, and what names their content."""

import hashlib
import json
from pathlib import Path

import huggingface_hub
import msgspec

CONFIGS = ("config.json", "params.json")
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 14


class _AdapterRanks(msgspec.Struct):
    r: int
    rank_pattern: dict[str, int] | None = None


def weight_files(folder: Path) -> list[Path]:
    """One whole copy of the weights, or nothing. Some models have them in shards and again in one consolidated file."""
    for suffix in ("safetensors", "bin", "pt"):
        files = sorted(file for file in folder.glob(f"*.{suffix}") if file.exists())
        files = [file for file in files if not file.name.startswith("consolidated")] or files
        for index in folder.glob(f"*model.{suffix}.index.json"):
            shards = {folder / name for name in json.loads(index.read_bytes())["weight_map"].values()}
            if shards & set(files):
                return sorted(shards) if shards <= set(files) else []
        if files:
            return files
    return []


def cached_folder(model: str, revision: str | None, cache: str | None = None) -> Path | None:
    """The hub's snapshot of a model, as far as it has been downloaded."""
    paths = (huggingface_hub.try_to_load_from_cache(model, name, cache, revision) for name in CONFIGS)
    return next((Path(path).parent for path in paths if isinstance(path, str)), None)


def revision_of(model: str, revision: str | None) -> str:
    """A commit of the hub, or a digest of a folder. A branch's name would stand for other weights after a push."""
    if Path(model).is_dir():
        return _digest(Path(model))
    folder = cached_folder(model, revision) if model.count("/") < 2 else None
    return folder.name if folder else revision or ""


def adapter_rank(path: str) -> int:
    """The highest of its modules'. Raises OSError or ValueError."""
    config = Path(path).expanduser() / "adapter_config.json"
    if not config.exists():
        config = Path(str(huggingface_hub.try_to_load_from_cache(path, config.name) or config))
    ranks = msgspec.json.decode(config.read_bytes(), type=_AdapterRanks)
    return max([ranks.r, *(ranks.rank_pattern or {}).values()])


def _digest(folder: Path) -> str:
    """Of the config and of samples from all through the weights, since reading them whole could take minutes."""
    configs = (folder / name for name in (*CONFIGS, "adapter_config.json"))
    digest = hashlib.sha256(b"".join(config.read_bytes() for config in configs if config.exists()))
    for path in weight_files(folder):
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:40]
