"""Results and calibrations as JSON files."""

from pathlib import Path
from typing import TypeVar

import msgspec

from baton.bench.errors import BenchError

T = TypeVar("T")


def read_json(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=kind)
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise BenchError(f"{path} is not a valid {kind.__name__.lower()} file: {error}") from error


def write_json(path: Path, value: object) -> None:
    """Replaces the file in one step, so that an interrupted benchmark leaves its earlier results whole."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(msgspec.json.encode(value) + b"\n")
        partial.replace(path)
    except OSError as error:
        raise BenchError(f"cannot write {path}: {error.strerror}") from error
