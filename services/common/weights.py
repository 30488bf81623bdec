"""A model's files: where they are, and which of them are its weights."""

import json
from pathlib import Path

import huggingface_hub
import msgspec

CONFIGS = ("config.json", "params.json")
_TEXT_FILES = ("*token*.json", "*.model", "vocab.*", "merges.txt", "chat_template.*", "generation_config.json")
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")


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


def text_files(folder: Path) -> list[Path]:
    """The files that shape a model's answers only through the router: its tokenizer, template and defaults."""
    return sorted({file for pattern in _TEXT_FILES for file in folder.glob(pattern)})


def adapter_files(folder: str) -> list[Path]:
    """Every file of an adapter that vLLM may read, whether it exists or not."""
    return [Path(folder, name) for name in _ADAPTER_FILES]


def adapter_rank(path: str) -> int:
    """The highest rank among the adapter's modules. Raises OSError or ValueError."""
    config = Path(path).expanduser() / "adapter_config.json"
    if not config.exists():
        config = Path(str(huggingface_hub.try_to_load_from_cache(path, config.name) or config))
    ranks = msgspec.json.decode(config.read_bytes(), type=_AdapterRanks)
    return max([ranks.r, *(ranks.rank_pattern or {}).values()])
