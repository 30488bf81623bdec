"""What can be known of a model before its weights are downloaded."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_FLOAT32 = ("float32", "float")


@dataclass
class Checkpoint:
    config: Mapping[str, Any]  # its config.json
    file_bytes: int  # the size of its weight files
    is_downloaded: bool

    @property
    def half_dtype(self) -> str:
        return "float16" if self._setting("dtype", "torch_dtype") == "float16" else "bfloat16"

    @property
    def has_experts(self) -> bool:
        return bool(self._setting("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts"))

    def loaded_bytes(self, dtype: str | None) -> int:
        """The size of the weights in memory. Without a dtype, vLLM loads them as 16-bit floats."""
        if self._setting("quantization_config"):
            return self.file_bytes
        return self.file_bytes * (1 + (dtype in _FLOAT32)) // (1 + (self._setting("dtype", "torch_dtype") in _FLOAT32))

    def _setting(self, *names: str) -> Any:
        parts = self.config, self.config.get("text_config") or {}
        return next((part[name] for part in parts for name in names if part.get(name)), None)


def read_config(folder: Path) -> dict[str, Any]:
    file = folder / "config.json"
    return dict(json.loads(file.read_bytes())) if file.exists() else {}
